"""Sends what a TRL trainer measures to the server, once for each optimiser step."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lossd import client

# TRL's name, and the keyword of `lossd.report`. Of two names with one keyword, the later wins.
_NAMES = {
    "kl": "kl",
    "entropy": "entropy",
    "clip_ratio/region_mean": "clip_ratio",
    "clip_ratio/low_mean": "clip_ratio_low",
    "clip_ratio/high_mean": "clip_ratio_high",
    "cispo_clip_ratio": "clip_ratio",
    "rewards/margins": "margin",
    "mean_token_accuracy": "accuracy",
    "rewards/accuracies": "accuracy",
}


def _live_tokens(inputs: Mapping[str, Tensor]) -> Tensor:
    if "completion_mask" in inputs:
        return (inputs["completion_mask"] * inputs.get("tool_mask", 1)).count_nonzero()
    labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
    return (labels != -100).sum()


class StepMetrics:
    """Averages over a step's micro-batches as TRL's own log does, so that the two agree.

    TRL has already combined the ranks' values. Each rank reports them with its own tokens.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._recording = False
        self._begin_step()

    def _begin_step(self) -> None:
        self._tokens: Tensor | int = 0
        self._loss: Tensor | float = 0.0
        self._values: dict[str, list[float]] = collections.defaultdict(list)

    def count(self, inputs: Mapping[str, Tensor]) -> None:
        if self._recording:
            self._tokens = self._tokens + _live_tokens(inputs)

    def record(self, training_step: Callable[[], Tensor]) -> Tensor:
        """Runs one micro-batch, and reports after a step's last."""
        if not client.remote():
            return training_step()
        logged = self._trainer._metrics["train"]
        seen = {name: len(logged.get(name, ())) for name in _NAMES}
        self._recording = True
        try:
            loss = training_step()
        finally:
            self._recording = False
        self._loss = self._loss + loss.detach()  # already this micro-batch's share
        for name in _NAMES:
            self._values[name] += logged.get(name, [])[seen[name] :]
        if self._trainer.accelerator.sync_gradients:
            means: dict[str, Any] = {
                _NAMES[name]: statistics.fmean(v) for name, v in self._values.items() if v
            }
            client.report(tokens=int(self._tokens), loss=self._loss, **means)
            self._begin_step()
        return loss
