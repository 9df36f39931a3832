"""Sends what a TRL trainer measures to the server, once for each optimiser step."""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lossd import client
from lossd._trainers.patching import replaced
from lossd._trainers.ratios import StepRatios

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
    "sampling/sampling_logp_difference/mean": "sampler_mismatch",
    "reward": "reward",
    "reward_std": "reward_std",
}
# The method that gives GRPO and RLOO their completions' log-probabilities, as its first result.
_SCORING = "_get_per_token_logps_and_entropies"


def _live_tokens(inputs: Mapping[str, Tensor]) -> Tensor:
    if "token_index" in inputs:  # AsyncGRPO packs shared prefixes once, and indexes into them
        return (inputs["token_index"] >= 0).sum()
    if "completion_mask" in inputs:
        return (inputs["completion_mask"] * inputs.get("tool_mask", 1)).count_nonzero()
    labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
    return (labels != -100).sum()


def _add_ratios(ratios: StepRatios, logp: Tensor, inputs: Mapping[str, Tensor]) -> None:
    if "completion_mask" not in inputs or logp.shape != inputs["completion_mask"].shape:
        return  # a subclass with batches of its own
    mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    if "old_logps" in inputs:
        # RLOO keeps only each sequence's sum, so its tokens share their mean log ratio, as in GSPO.
        total = torch.where(mask != 0, logp, 0).sum(1) - inputs["old_logps"]
        ratios.add((total / mask.sum(1).clamp(min=1))[:, None].expand_as(logp), mask, None)
    elif (old := inputs.get("old_per_token_logps")) is not None or client.remote():
        ratios.add(logp - (logp if old is None else old), mask, inputs["completion_ids"])


class _LogReader:
    """Follows the lists of training metrics that a trainer appends to, and drops when it logs."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._positions: dict[str, tuple[list[float], int]] = {}
        self.read()

    def read(self) -> dict[str, list[float]]:
        """The values that were appended since the last call."""
        new = {}
        for name in _NAMES:
            values = self._trainer._metrics["train"].get(name, [])
            known, count = self._positions.get(name, (None, 0))
            new[name] = values[count if values is known else 0 :]
            self._positions[name] = values, len(values)
        return new


class _StepMetrics:
    """Averages over a step's micro-batches as TRL's own log does, so that the two agree.

    TRL has already combined the ranks' values. Each rank reports them with its own counts.
    """

    def __init__(self) -> None:
        self.tokens: Tensor | int = 0
        self.examples = 0  # pairs or sequences, for a preference loss
        self.loss: Tensor | float = 0.0
        self.values: dict[str, list[float]] = collections.defaultdict(list)  # by TRL's name
        self.ratios = StepRatios()

    def report(self) -> None:
        means = {_NAMES[name]: statistics.fmean(v) for name, v in self.values.items() if v}
        examples = self.examples or None
        client.report_step(
            self.tokens, examples, {"loss": self.loss, **means}, self.ratios.fields()
        )


@contextlib.contextmanager
def reporting(trainer: Any, rows_per_example: int | None) -> Iterator[None]:
    """Collects from each micro-batch's loss and backward pass, and reports after a step's last.

    A preference trainer's metrics are weighted by its examples, each of `rows_per_example` rows of
    the batch. With None, they are weighted by tokens.
    """
    compute_loss, backward = trainer.compute_loss, trainer.accelerator.backward
    step, log = _StepMetrics(), _LogReader(trainer)
    score = getattr(trainer, _SCORING, None)
    trained: list[Tensor] = []  # the log-probabilities that the running `compute_loss` trains on

    def scoring(*args: Any, **kwargs: Any) -> Any:
        assert score is not None
        results = score(*args, **kwargs)
        if results[0].requires_grad:
            trained[:] = [results[0].detach()]
        return results

    @functools.wraps(compute_loss)
    def counting(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if client.remote() and torch.is_grad_enabled():
            step.tokens = step.tokens + _live_tokens(inputs)
            if rows_per_example is not None:
                step.examples += len(inputs["completion_mask"]) // rows_per_example
        trained.clear()
        loss = compute_loss(model, inputs, *args, **kwargs)
        if trained:  # TRL has just waited for its own metrics, so this stalls no GPU
            _add_ratios(step.ratios, trained.pop(), inputs)
        return loss

    @functools.wraps(backward)
    def finishing(loss: Tensor, **kwargs: Any) -> None:
        nonlocal step
        backward(loss, **kwargs)
        logged = log.read()
        if client.remote():
            for name, values in logged.items():
                step.values[name] += values
            step.loss = step.loss + loss.detach()  # Trainer has scaled it for accumulation
        if trainer.accelerator.sync_gradients:
            finished, step = step, _StepMetrics()
            if client.remote():
                finished.report()

    with (
        replaced(trainer, "compute_loss", counting),
        replaced(trainer.accelerator, "backward", finishing),
        replaced(trainer, _SCORING, functools.wraps(score)(scoring))
        if score
        else contextlib.nullcontext(),
    ):
        yield
