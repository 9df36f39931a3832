"""Notices a `Trainer` that was meant to use lossd and does not."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from lossd._trainers.patching import replaced
from lossd.errors import LossdWarning
from lossd.torch import _step
from lossd.torch._compiler import uncompiled


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_trainer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


@uncompiled
def running_trainer() -> Any:
    """The `Trainer` whose training step or evaluation has made this call, or None.

    A trainer leaves no reference to itself on its model, so only the stack tells.
    """
    for frame in _callers():
        in_step = frame.f_code.co_name in ("training_step", "evaluation_loop")
        if in_step and is_trainer(trainer := frame.f_locals.get("self")):
            return trainer
    return None


@uncompiled
def trainer_wants_logits() -> bool:
    """True inside `Trainer.predict`, and inside `evaluate` with `compute_metrics`.

    Trainer makes the same call whether or not it will read the logits, so only its frame tells.
    """
    for frame in _callers():
        if frame.f_code.co_name == "prediction_step" and "prediction_loss_only" in frame.f_locals:
            return not frame.f_locals["prediction_loss_only"]
    return False


@contextlib.contextmanager
def checking_first_loss(trainer: Any, entry_point: str) -> Iterator[None]:
    """Warns if the first loss that the trainer differentiates does not come from lossd."""
    backward = trainer.accelerator.backward
    checked = False

    @functools.wraps(backward)
    def checking(loss: Tensor, **kwargs: Any) -> Any:
        nonlocal checked
        is_first, checked = not checked, True
        if is_first and not any(_step.calls_behind(loss)):
            message = f"{entry_point}: {type(trainer).__name__} computes its loss without lossd"
            warnings.warn(f"{message}, {_why_unused(trainer)}", LossdWarning, stacklevel=2)
        return backward(loss, **kwargs)

    with replaced(trainer.accelerator, "backward", checking):
        yield


def _why_unused(trainer: Any) -> str:
    if getattr(trainer, "compute_loss_func", None) is not None:
        return "because `compute_loss_func` takes the full logits; leave it out"
    if trainer.args.label_smoothing_factor:
        return "because `label_smoothing_factor` takes the full logits; set it to 0"
    if trainer.args.use_liger_kernel:
        return "because Liger-Kernel has replaced the model's loss; set use_liger_kernel=False"
    return "by code of its own; call a function or class of lossd.torch there"
