"""Computes a Hugging Face model's loss without its logits. See docs/transformers.md."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lossd._trainers import head
from lossd._trainers.deferring import Deferral, Rehearsal
from lossd._trainers.logits import DeferredLogits
from lossd.torch._compiler import uncompiled

__all__ = ["patch", "unpatch"]

ModelT = TypeVar("ModelT", bound=torch.nn.Module)


@dataclasses.dataclass
class _Patch:
    """Kept on the model and not in a closure, so that a deep copy of the model has its own.

    Other libraries wrap `forward` too, and nothing tells whether theirs still calls ours. So
    patching again adds a new one on top, and only the newest is active.
    """

    earlier: Callable[..., Any] | None  # the instance's own `forward`, if it had one
    active: bool = True


def patch(model: ModelT) -> ModelT:
    """Makes `model(..., labels=...)` compute its loss with lossd and return `logits=None`.

    Calls without labels, and so `generate`, are unchanged. `model` may be wrapped by PEFT, DDP or
    torch.compile. Returns it. Raises `InvalidArgumentError` for a head that lossd cannot reproduce.
    """
    inner = head.unwrap(model)
    rehearsal = Rehearsal(inner)
    if rehearsal.run(type(inner).forward, labels=rehearsal.ids) is not None:
        rehearsal.require_loss()
    unpatch(inner)
    patches = vars(inner).setdefault("_lossd_patches", [])
    patches.append(_Patch(vars(inner).get("forward")))
    inner.forward = types.MethodType(_fused(type(inner).forward, len(patches) - 1), inner)
    return model


def unpatch(model: ModelT) -> ModelT:
    """Undoes `patch`, if it was applied. Returns the model."""
    inner = head.unwrap(model)
    patches: list[_Patch] = getattr(inner, "_lossd_patches", [])
    if not patches:
        return model
    patches[-1].active = False
    outermost = getattr(inner.forward, "__func__", None)
    if getattr(outermost, "_lossd_itself", False) is outermost:
        del inner.forward
        if (earlier := patches.pop().earlier) is not None:
            inner.forward = earlier
        if not patches:
            del inner._lossd_patches
    return model


def _fused(own: Callable[..., Any], index: int) -> Callable[..., Any]:
    names = list(inspect.signature(own).parameters)[1:]

    @functools.wraps(own)  # `generate` and `Trainer` read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state: _Patch = self._lossd_patches[index]
        plain = state.earlier or types.MethodType(type(self).forward, self)
        given = dict(zip(names, args, strict=False)) | kwargs
        labels = given.get("labels")
        if labels is None:
            labels = kwargs.get("shift_labels")
        if labels is None or not state.active:
            return plain(*args, **kwargs)
        if not self.training and not torch.is_grad_enabled() and _trainer_wants_logits():
            return plain(*args, **kwargs)
        if kwargs.get("num_items_in_batch") is not None:
            kwargs["num_items_in_batch"] = _never_zero(kwargs["num_items_in_batch"])
        if given.get("labels") is None:  # models compute a loss only if they have these
            kwargs["labels"] = labels
        deferral = Deferral(self)
        with deferral.in_force():
            output = plain(*args, **kwargs)
        deferral.require_loss()
        return _without_logits(output)

    vars(forward)["_lossd_itself"] = forward  # a plain mark would be copied to wrappers
    return forward


@uncompiled
def _trainer_wants_logits() -> bool:
    """True inside `Trainer.predict`, and inside `evaluate` with `compute_metrics`.

    Trainer makes the same call whether or not it will read the logits, so only its frame tells.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "prediction_step" and "prediction_loss_only" in frame.f_locals:
            return not frame.f_locals["prediction_loss_only"]
        frame = frame.f_back
    return False


def _never_zero(count: Tensor | float) -> Tensor | float:
    """With no labels the sum is 0, and so is the loss."""
    return count + (count == 0)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, DeferredLogits) else value for value in output)
    if not isinstance(output, dict):
        return output
    kept = {name: value for name, value in output.items() if not isinstance(value, DeferredLogits)}
    return type(output)(**kept)
