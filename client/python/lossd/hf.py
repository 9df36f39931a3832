"""Computes a Hugging Face model's loss without its logits. See docs/transformers.md."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lossd import trl
from lossd._trainers import accumulation, matching, named, trl_hooks, usage
from lossd._trainers.deferral import Deferral, DryRun
from lossd._trainers.head import unwrap
from lossd._trainers.logits import DeferredLogits
from lossd.client import Head
from lossd.errors import InvalidArgumentError, LossdWarning

__all__ = ["patch", "unpatch"]

ModelT = TypeVar("ModelT", bound=torch.nn.Module)

# The trainers that have been seen to run a patched model. Each keeps under `_UNDO` what undoes
# lossd's changes to it.
_served: weakref.WeakSet[Any] = weakref.WeakSet()
_UNDO = "_lossd_patch_undo"


@dataclasses.dataclass(eq=False)
class _Patch:
    """One call of `patch`. It is kept on the model, so that a copy of the model has its own.

    Other libraries wrap `forward` too, and nothing tells whether theirs still calls ours. So
    patching again adds a new one on top, and only the newest is active.
    """

    model: Any
    index: int  # in `model._lossd_patches`
    # The methods that it hides, where the instance had its own.
    earlier: Callable[..., Any] | None
    earlier_train: Callable[..., Any] | None = None
    active: bool = True
    named: bool = False  # it has bound a named head to the model

    def install(self) -> None:
        own, attributes = type(self.model), vars(self.model)
        # `__setstate__` relies on the methods coming after `_lossd_patches` among the attributes.
        attributes.setdefault("_lossd_patches", ())
        for name, method in (
            ("forward", _fused_forward(own.forward, self.index)),
            ("train", _watching_train(self.index)),
        ):
            attributes.pop(name, None)
            attributes[name] = types.MethodType(method, self.model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keeps a pickled model patched.

        Pickle stores a bound method as `getattr(model, name)`, and evaluates that while the new
        model is still empty, which would find the method of the class. It restores attributes in
        order, so installing the methods here lets that lookup find them instead.
        """
        vars(self).update(state)
        if "model" in state:  # not in a pickle of lossd 0.1
            self.install()


def patch(model: ModelT, head: Head | None = None) -> ModelT:
    """Makes `model(..., labels=...)` compute its loss with lossd and return `logits=None`.

    Calls without labels, and so `generate`, are unchanged. `model` may be wrapped by PEFT, DDP or
    torch.compile. Returns it. Raises `InvalidArgumentError` for a head that lossd cannot reproduce.

    A trainer of TRL that runs the model is attached, as by `lossd.trl.attach`. Any trainer that
    computes its loss without lossd gives a `LossdWarning` in its first step.

    A named `head` stands in for the model's own, which must be frozen and match it, or be absent.
    An untied one moves to host memory until a call needs logits.
    """
    inner = unwrap(model)
    with contextlib.ExitStack() as undo:
        match = None if head is None else matching.match("head", head, inner, "offload", undo)
        if match is not None:
            match.require_frozen()
        dry_run = DryRun(inner)
        if dry_run.run(type(inner).forward, labels=dry_run.ids) is not None:
            dry_run.require_loss()
        undo.pop_all()
    unpatch(inner)
    patches = getattr(inner, "_lossd_patches", ())
    new = _Patch(inner, len(patches), vars(inner).get("forward"), vars(inner).get("train"))
    inner._lossd_patches = (*patches, new)  # never changed in place, as shallow copies share it
    new.install()
    if match is not None:
        match.bind()
        new.named = True
    return model


def unpatch(model: ModelT) -> ModelT:
    """Undoes `patch`, if it was applied. Returns the model."""
    inner = unwrap(model)
    if not hasattr(inner, "_lossd_patches"):
        return model
    *patches, newest = inner._lossd_patches
    newest.active = False
    for trainer in list(_served):
        if newest in _patches_of(trainer):
            _served.remove(trainer)
            vars(trainer).pop(_UNDO).close()
    if newest.named:
        newest.named = False
        for linear in named.bound_linears(inner):
            named.unbind(linear)
    # Beneath another library's wrapper, the inactive methods have to stay.
    outermost = getattr(inner.forward, "__func__", None)
    if getattr(outermost, "_lossd_itself", False) is outermost:
        for name, earlier in (("forward", newest.earlier), ("train", newest.earlier_train)):
            vars(inner).pop(name, None)
            if earlier is not None:
                vars(inner)[name] = earlier
        inner._lossd_patches = tuple(patches)
        if not patches:
            del inner._lossd_patches
    return model


def _fused_forward(own: Callable[..., Any], index: int) -> Callable[..., Any]:
    names = list(inspect.signature(own).parameters)[1:]

    @functools.wraps(own)  # `generate` and `Trainer` read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state: _Patch = self._lossd_patches[index]
        plain = state.earlier or types.MethodType(type(self).forward, self)
        given = dict(zip(names, args, strict=False)) | kwargs
        labels = given.get("labels")
        if labels is None:
            labels = kwargs.get("shift_labels")
        # TRL's `fused_lm_head` never calls the head. `lossd.trl` serves it.
        if labels is None or not state.active or kwargs.get("fused_lm_head"):
            return plain(*args, **kwargs)
        if not self.training and not torch.is_grad_enabled() and usage.trainer_wants_logits():
            return plain(*args, **kwargs)
        if kwargs.get("num_items_in_batch") is not None:
            kwargs["num_items_in_batch"] = _never_zero(kwargs["num_items_in_batch"])
        if given.get("labels") is None:  # models compute a loss only if they have these
            kwargs["labels"] = labels
        deferral = Deferral(self)
        with deferral.activate():
            output = plain(*args, **kwargs)
        deferral.require_loss()
        return _without_logits(output)

    # `functools.wraps` copies attributes to a wrapper, so a flag would not tell the two apart.
    vars(forward)["_lossd_itself"] = forward
    return forward


def _watching_train(index: int) -> Callable[..., Any]:
    """A `train` method that notices trainers.

    Many never reach the patched `forward`, but all set the model's mode before they compute a loss.
    """

    def train(self: Any, mode: bool = True) -> Any:
        state: _Patch = self._lossd_patches[index]
        trainer = usage.running_trainer() if state.active else None
        if trainer is not None and trainer not in _served and state in _patches_of(trainer):
            vars(trainer)[_UNDO] = _serve(trainer)
            _served.add(trainer)
        return (state.earlier_train or types.MethodType(type(self).train, self))(mode)

    return train


def _patches_of(trainer: Any) -> list[_Patch]:
    modules = trainer.model.modules()
    return [each for module in modules for each in vars(module).get("_lossd_patches", ())]


def _serve(trainer: Any) -> contextlib.ExitStack:
    """Makes a trainer of a patched model use lossd or warn. Closing the result undoes that."""
    undo = contextlib.ExitStack()
    if not trl_hooks.trl_bases(trainer):
        undo.enter_context(accumulation.summing_on_server(trainer))
        undo.enter_context(usage.checking_first_loss(trainer, "lossd.hf.patch"))
    elif not trl_hooks.is_attached(trainer):
        try:
            undo.callback(trl.detach, trl.attach(trainer))
        except InvalidArgumentError as error:
            message = f"lossd.hf.patch has no effect on this trainer's loss. {error}"
            warnings.warn(message, LossdWarning, stacklevel=2)
    return undo


def _never_zero(count: Tensor | float) -> Tensor | float:
    """Turns 0 into 1, so that a batch without labels has a loss of 0 and not 0 / 0."""
    return count + (count == 0)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, DeferredLogits) else value for value in output)
    if not isinstance(output, dict):
        return output
    kept = {name: value for name, value in output.items() if not isinstance(value, DeferredLogits)}
    return type(output)(**kept)
