"""Chooses between exact, FP8 and sampled gradients. docs/backward-modes.md says what is traded."""

from __future__ import annotations

import contextvars
import dataclasses
import itertools
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lossd.errors import InvalidArgumentError, LossdWarning

_DEFAULT_THRESHOLD = 2.0**-12
# Why a step got exact gradients, by the `exact_because` of its `SamplingReport` or `Fp8Report`.
_WHY_NOT_SAMPLED = {
    "flat_rows": "its rows are so flat that dense products are faster",
    "workspace": "its entries would not fit the workspace",
    "loss": "distillation and losses on given matrices are not sampled",
    "label_smoothing": "label smoothing gives every token a gradient",
    "forced_plan": "another plan was forced",
    "token_sets": "steps with score_ids, support_ids or top_k are not sampled",
    "adapter": "a head with an adapter is not sampled",
    "temperatures": "steps with a temperature for each token are not sampled",
}
_WHY_NOT_FP8 = {
    "device": "this device has no FP8 tensor cores",
    "slower": "exact GEMMs are faster at its sizes",
    "workspace": "its tiles would not fit the workspace",
    "inaccurate": "its error in 8 bits would be too large, or its gradient is not finite",
    "loss": "distillation and losses on given matrices have no FP8 plan",
    "label_smoothing": "label smoothing has no FP8 plan",
    "forced_plan": "another plan was forced",
    "token_sets": "steps with score_ids, support_ids or top_k have no FP8 plan",
    "adapter": "a head with an adapter has no FP8 plan",
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """What a sampled or FP8 backward pass traded.

    Attributes:
        entries_per_row: those that were drawn, or kept out of FP8. The mean over the rows that have
            a gradient, targets included.
        relative_error: an estimate of the worst gradient's relative L2 error.
    """

    entries_per_row: float
    relative_error: float


@dataclasses.dataclass(frozen=True)
class _Mode:
    sampled: bool
    fp8: bool
    threshold: float
    seed: int | None
    calls: Iterator[int]


# A step's random draws follow from (seed, call number). Modes without a seed of their own all use
# PyTorch's, so they share one counter: otherwise a new mode would repeat an earlier one's draws.
_unseeded_calls = itertools.count()
_chosen: _Mode | None = None
_pinned: contextvars.ContextVar[_Mode] = contextvars.ContextVar("mode")
_latest: Sampling | None = None
_warned: set[str] = set()


def _parse(name: str, mode: object) -> tuple[bool, bool]:
    """Whether a mode allows sampling, and whether it allows FP8."""
    parts = sorted(part.strip() for part in mode.split(",")) if isinstance(mode, str) else []
    if parts not in (["exact"], ["sampled"], ["fp8"], ["fp8", "sampled"]):
        raise InvalidArgumentError(
            f"{name}: got {mode!r}, want 'exact' or 'sampled' or 'fp8', or 'sampled,fp8' for both"
        )
    return "sampled" in parts, "fp8" in parts


class backward_mode:
    """Sets how this process forms gradients from now on, or, as a context, until the block ends.

    A step keeps the mode in which its forward pass began.

    Args:
        mode: "exact", "fp8" or "sampled". With "sampled,fp8", a step that cannot be sampled tries
            FP8 before it runs exact. The other arguments are sampling's.
        threshold: probabilities below it are sampled. A lower one costs more and errs less.
        seed: with the number of steps since this call, it decides the draws. None takes
            `torch.initial_seed()` and the number of all steps that had no seed.
    """

    def __init__(
        self, mode: str, threshold: float = _DEFAULT_THRESHOLD, seed: int | None = None
    ) -> None:
        sampled, fp8 = _parse("mode", mode)
        if not (isinstance(threshold, numbers.Real) and 0 < threshold <= 1):
            raise InvalidArgumentError(
                f"threshold: got {threshold!r}, want a probability above 0 and at most 1"
            )
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise InvalidArgumentError(f"seed: got {seed!r}, want an integer or None")
        if fp8 and not sampled and (threshold != _DEFAULT_THRESHOLD or seed is not None):
            message = "threshold and seed are unread, as mode 'fp8' samples nothing"
            warnings.warn(message, LossdWarning, stacklevel=2)
        calls = _unseeded_calls if seed is None else itertools.count()
        self._mode: _Mode = _Mode(sampled, fp8, float(threshold), seed, calls)
        self._outer: list[_Mode | None] = []
        self._entered: bool = False
        self._set()

    def _set(self) -> None:
        global _chosen
        self._outer.append(_chosen)
        _chosen = self._mode

    def __enter__(self) -> backward_mode:
        global _chosen
        if self._entered:
            self._set()
        self._entered, _chosen = True, self._mode
        return self

    def __exit__(self, *exception: object) -> None:
        global _chosen
        _chosen = self._outer.pop()


def last_sampling() -> Sampling | None:
    """What this process's latest backward pass through lossd traded. None if it was exact."""
    return _latest


def _current_mode() -> _Mode:
    if mode := _pinned.get(_chosen):
        return mode
    text = os.environ.get("LOSSD_BACKWARD", "").strip().lower() or "exact"
    return _Mode(*_parse("LOSSD_BACKWARD", text), _DEFAULT_THRESHOLD, None, _unseeded_calls)


def is_on() -> bool:
    """Whether a step that begins now asks for sampled gradients."""
    return _current_mode().sampled


def pin_mode() -> None:
    """Keeps the present mode for this context, whatever the process chooses later.

    The context's call numbers are fixed now, so that its draws do not depend on threads' timing.
    """
    mode = _current_mode()
    if mode.sampled:
        first = next(mode.calls)
        calls = (hash((first, later)) % 2**64 if later else first for later in itertools.count())
        mode = dataclasses.replace(mode, calls=calls)
    _pinned.set(mode)


def next_request() -> dict[str, dict[str, Any]]:
    """The `sampling` and `fp8` messages of a step with gradients. Exact ones have neither."""
    mode = _current_mode()
    messages: dict[str, dict[str, Any]] = {"fp8": {}} if mode.fp8 else {}
    if mode.sampled:
        seed = (torch.initial_seed() if mode.seed is None else int(mode.seed)) % 2**64
        messages["sampling"] = {"threshold": mode.threshold, "seed": seed, "call": next(mode.calls)}
    return messages


def _served(report: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The part of a `Report` about the mode that served the step, unless that was exact."""
    parts = (report["sampling"], report["fp8"])
    return next((part for part in parts if part and not part["exact_because"]), None)


def warn_if_exact(report: Mapping[str, Any]) -> None:
    """Warns, once for each cause, if a `Report` says that no mode that was asked for served."""
    if _served(report):
        return
    for name, part, reasons in (
        ("sampled", report["sampling"], _WHY_NOT_SAMPLED),
        ("FP8", report["fp8"], _WHY_NOT_FP8),
    ):
        if not part:
            continue
        reason = reasons.get(part["exact_because"], part["exact_because"])
        message = f"a step gets exact gradients, not {name} ones, as {reason}"
        if message not in _warned:
            _warned.add(message)
            warnings.warn(message, LossdWarning, stacklevel=2)


def note_backward(report: Mapping[str, Any]) -> None:
    """Records a backward pass's `Report` for `last_sampling`."""
    global _latest
    _latest = None
    warn_if_exact(report)
    if served := _served(report):
        _latest = Sampling(served["entries_per_row"], served["relative_error"])
