"""Gives the models of a TRL trainer their named heads, and finds them again in TRL's hooks."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lossd._trainers import head, matching, named
from lossd._trainers.logits import Operands
from lossd._trainers.patching import replaced, set_to
from lossd.errors import InvalidArgumentError

# The trainer's layers that have a named head, while it scores tokens.
_bound: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("bound", default=())


def models_of(trainer: Any) -> list[Any]:
    """The policy, and any reference and teachers."""
    models = trainer.model, getattr(trainer, "ref_model", None), *_teachers_of(trainer).values()
    return [head.unwrap(model) for model in models if model is not None]


def _teachers_of(trainer: Any) -> dict[Any, Any]:
    """By their ids. A single one's is None."""
    single = getattr(trainer, "teacher_model", None)
    return getattr(trainer, "teacher_models", None) or ({} if single is None else {None: single})


def match(
    trainer: Any,
    policy_head: object,
    ref_head: object,
    teacher_head: object,
    generates: bool,
    undo: contextlib.ExitStack,
) -> list[matching.Match]:
    """Checks the handles that `attach` was given. `undo` is as for `matching.match`."""
    policy = head.unwrap(trainer.model)
    # TRL updates a reference from all of the policy's parameters.
    policy_own: named.Own = "keep" if generates or _updates_reference(trainer) else "offload"
    matches: dict[Any, matching.Match] = {}  # by layer

    def add(field: str, handle: object, model: Any, own: named.Own, linear: Any = None) -> None:
        own = policy_own if model is policy else own
        new = matching.match(field, handle, model, own, undo, linear)
        if model is policy and new.linear is head.linear_of(policy):
            new.require_frozen()
        first = matches.setdefault(new.linear, new).binding
        if first.head._id != new.binding.head._id:
            raise InvalidArgumentError(
                f"{field}: got head {new.binding.head.name!r}, want the same content as "
                f"{first.field}, {first.head.name!r}, since both stand for one layer"
            )

    if policy_head is not None:
        add("head", policy_head, policy, policy_own)
    if ref_head is not None:
        _require_fixed_reference(trainer)
        if getattr(trainer, "ref_model", None) is not None:
            add("ref_head", ref_head, head.unwrap(trainer.ref_model), "free")
        elif hasattr(trainer, "ref_model") and hasattr(trainer.model, "peft_config"):
            add("ref_head", ref_head, policy, policy_own, head.reference_linear_of(policy))
        else:
            raise InvalidArgumentError(
                f"ref_head: got one for a {type(trainer).__name__} without a reference, want none"
            )
    for field, handle, teacher in _teacher_handles(trainer, teacher_head):
        add(field, handle, head.unwrap(teacher), _teacher_own(trainer))
    if policy_own == "keep":  # `lossd.hf.patch` may have offloaded it
        for linear in named.bound_linears(policy):
            named.restore(linear)
    return list(matches.values())


def _teacher_handles(trainer: Any, given: object) -> list[tuple[str, object, Any]]:
    """Each handle's field, the handle, and its teacher."""
    teachers = _teachers_of(trainer)
    if given is None:
        return []
    if not teachers:
        raise InvalidArgumentError(
            f"teacher_head: got one for a {type(trainer).__name__} without a teacher, want none"
        )
    want = "one head" if None in teachers else f"a dict with keys among {list(teachers)}"
    if not isinstance(given, Mapping):
        if len(teachers) > 1:
            raise InvalidArgumentError(f"teacher_head: got {type(given).__name__}, want {want}")
        return [("teacher_head", given, teacher) for teacher in teachers.values()]
    if unknown := [key for key in given if key not in teachers]:
        raise InvalidArgumentError(f"teacher_head: got the keys {unknown}, want {want}")
    return [(f"teacher_head[{key!r}]", handle, teachers[key]) for key, handle in given.items()]


def _teacher_own(trainer: Any) -> named.Own:
    """GKD's and GOLD's teacher generates under `seq_kd`, and `compute_metrics` takes its logits."""
    if not hasattr(trainer, "seq_kd"):
        return "free"
    return "keep" if trainer.seq_kd else "free" if trainer.compute_metrics is None else "offload"


def _updates_reference(trainer: Any) -> bool:
    callbacks = trainer.callback_handler.callbacks
    return getattr(trainer.args, "sync_ref_model", False) or any(
        getattr(each, "update_ref_model", False) or type(each).__name__ == "SyncRefModelCallback"
        for each in callbacks
    )


def _require_fixed_reference(trainer: Any) -> None:
    if _updates_reference(trainer):
        raise InvalidArgumentError(
            "ref_head: got one for a reference that `sync_ref_model` or a callback updates, want "
            "none, as a named head would stay behind"
        )


@contextlib.contextmanager
def in_use(trainer: Any) -> Iterator[None]:
    """Lets `with_handle` find the trainer's named heads."""
    reference = getattr(trainer, "ref_model", None)
    if reference is not None and named.bound_linears(head.unwrap(reference)):
        _require_fixed_reference(trainer)  # a callback may have been added since `attach`
    linears = [linear for model in models_of(trainer) for linear in named.bound_linears(model)]
    with set_to(_bound, linears), contextlib.ExitStack() as stack:
        for linear in linears:
            if head.is_dtensor(linear.weight):
                stack.enter_context(_never_gathered(linear))
        yield


def _never_gathered(linear: Any) -> contextlib.AbstractContextManager[None]:
    """TRL gathers a sharded weight and may cast it. Here both give a scalar that names `linear`."""
    token = torch.zeros(())
    vars(token).update(_lossd_linear=linear, to=lambda *args: token)
    return replaced(linear.weight, "full_tensor", lambda: token)


def with_handle(given: Operands, is_teacher: bool = False) -> Operands:
    """Puts the named head in the place of a weight that TRL has read from a bound layer."""
    weight = given.weight
    if not isinstance(weight, Tensor):  # It has an adapter, which no named head can.
        return given
    for linear in _bound.get():
        if linear.weight is weight or vars(weight).get("_lossd_linear") is linear:
            binding = named.binding_of(linear)
            assert binding is not None
            # Not by `binding.of_policy`: a teacher's layer may share its weight with the policy's.
            is_trained = any(each.requires_grad for each in linear.parameters())
            if is_trained and torch.is_grad_enabled() and not is_teacher:
                raise named.trained_error(binding.field, binding.head)
            return binding.applied_once(given.hidden, given.logit_scale, given.softcap)
    return given
