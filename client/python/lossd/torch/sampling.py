"""Chooses between exact and sampled gradients. docs/sampling.md says what is traded."""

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
# Why a step got exact gradients, by the `exact_because` of its `SamplingReport`.
_FALLBACK_REASONS = {
    "flat_rows": "its rows are so flat that dense products are faster",
    "workspace": "its entries would not fit the workspace",
    "loss": "distillation and losses on given matrices are not sampled",
    "label_smoothing": "label smoothing gives every token a gradient",
    "forced_plan": "another plan was forced",
    "token_sets": "steps with score_ids, support_ids or top_k are not sampled",
    "adapter": "a head with an adapter is not sampled",
    "temperatures": "steps with a temperature for each token are not sampled",
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """What a sampled backward pass traded.

    Attributes:
        entries_per_row: the mean over the rows that have a gradient, targets included.
        relative_error: an estimate of the worst gradient's relative L2 error.
    """

    entries_per_row: float
    relative_error: float


@dataclasses.dataclass(frozen=True)
class _Mode:
    sampled: bool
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


def _is_sampled(name: str, mode: object) -> bool:
    if mode not in ("exact", "sampled"):
        raise InvalidArgumentError(f"{name}: got {mode!r}, want 'exact' or 'sampled'")
    return mode == "sampled"


class backward_mode:
    """Sets how this process forms gradients from now on, or, as a context, until the block ends.

    A step keeps the mode in which its forward pass began.

    Args:
        mode: "exact" or "sampled".
        threshold: probabilities below it are sampled. A lower one costs more and errs less.
        seed: with the number of steps since this call, it decides the draws. None takes
            `torch.initial_seed()` and the number of all steps that had no seed.
    """

    def __init__(
        self, mode: str, threshold: float = _DEFAULT_THRESHOLD, seed: int | None = None
    ) -> None:
        sampled = _is_sampled("mode", mode)
        if not (isinstance(threshold, numbers.Real) and 0 < threshold <= 1):
            raise InvalidArgumentError(
                f"threshold: got {threshold!r}, want a probability above 0 and at most 1"
            )
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise InvalidArgumentError(f"seed: got {seed!r}, want an integer or None")
        calls = _unseeded_calls if seed is None else itertools.count()
        self._mode: _Mode = _Mode(sampled, float(threshold), seed, calls)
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
    """What this process's latest backward pass through lossd sampled. None if it was exact."""
    return _latest


def _current_mode() -> _Mode:
    if mode := _pinned.get(_chosen):
        return mode
    text = os.environ.get("LOSSD_BACKWARD", "").strip().lower() or "exact"
    return _Mode(_is_sampled("LOSSD_BACKWARD", text), _DEFAULT_THRESHOLD, None, _unseeded_calls)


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


def next_request() -> dict[str, Any]:
    """The `Sampling` message for a step with gradients, or nothing for exact ones."""
    mode = _current_mode()
    if not mode.sampled:
        return {}
    seed = torch.initial_seed() if mode.seed is None else int(mode.seed)
    return {"threshold": mode.threshold, "seed": seed % 2**64, "call": next(mode.calls)}


def warn_if_exact(report: Mapping[str, Any] | None) -> None:
    """Warns, once for each cause, if a `SamplingReport` says that the step was not sampled."""
    cause = report and report["exact_because"]
    if cause and cause not in _warned:
        _warned.add(cause)
        reason = _FALLBACK_REASONS.get(cause, cause)
        message = f"a step gets exact gradients, not sampled ones, as {reason}"
        warnings.warn(message, LossdWarning, stacklevel=2)


def note_backward(report: Mapping[str, Any] | None) -> None:
    """Records a backward pass's `SamplingReport` for `last_sampling`."""
    global _latest
    _latest = None
    warn_if_exact(report)
    if report and not report["exact_because"]:
        _latest = Sampling(report["entries_per_row"], report["relative_error"])
