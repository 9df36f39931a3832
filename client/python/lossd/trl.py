"""Computes a TRL trainer's log-probabilities or divergences with lossd. See docs/trl.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lossd._trainers import accumulation, trl_gkd, trl_heads, trl_hooks, trl_metrics, usage
from lossd._trainers.head import handed_over, linear_of, showing_base, unwrap
from lossd._trainers.patching import replaced, set_to
from lossd.client import Head
from lossd.errors import InvalidArgumentError
from lossd.torch import tracing

__all__ = ["attach", "detach"]

TrainerT = TypeVar("TrainerT")

# TRL's trainers, by their class names without "Trainer". A subclass counts as its nearest base.
_HOOKS = {
    **dict.fromkeys(("GRPO", "AsyncGRPO", "RLOO", "DPO", "KTO", "SFT"), trl_hooks.LOGPROBS),
    "Distillation": trl_hooks.DIVERGENCE,
}
_GKD = ("GKD", "GOLD")
_FULL_LOGITS = "computes its loss from full logits, with no hook for a fused head"
_REFUSED = {
    **dict.fromkeys(("CPO", "ORPO", "OnlineDPO", "SDFT", "SDPO", "IWOPD"), _FULL_LOGITS),
    "ServerDistillation": _FULL_LOGITS,
    "AsyncDistillation": "multiplies by the head's weight itself, with no hook for a fused head",
    "Reward": "trains a model that has no language-model head",
}
_OFFLINE = ("SFT", "DPO", "KTO")  # the others generate with the policy
_ROWS_PER_EXAMPLE = {"DPO": 2, "KTO": 1}
# The methods in which a trainer scores tokens. Each trainer has some of them.
_SCORING = ("compute_loss", "_get_per_token_logps_and_entropies", "compute_ref_log_probs")


def attach(
    trainer: TrainerT,
    head: Head | None = None,
    ref_head: Head | None = None,
    teacher_head: Head | Mapping[str, Head] | None = None,
) -> TrainerT:
    """Makes a trainer of TRL use lossd, and returns it. docs/trl.md lists those that can.

    Other trainers in the process are unaffected. The trainer still applies its own formula, and
    its metrics go to `lossd.report` after each optimiser step. Raises `InvalidArgumentError` for a
    release of TRL, a trainer or a head that is not supported. Warns at the first step if the
    trainer's loss turns out not to come from lossd.

    A named head stands in for a model's own, which it must match, and which is then freed where
    nothing else needs it.

    Args:
        head: for the policy's head, which must be frozen.
        ref_head: for the reference's.
        teacher_head: for the teacher's, or for several by their keys in `teacher_model`.
    """
    kind = _kind_of(trainer)
    with contextlib.ExitStack() as undo:
        matches = trl_heads.match(trainer, head, ref_head, teacher_head, kind not in _OFFLINE, undo)
        if not trl_hooks.is_attached(trainer):
            vars(trainer)[trl_hooks.UNDO] = _install(trainer, kind)
        undo.pop_all()
    # Last, because a head that has been freed cannot be put back if something else is refused.
    for match in matches:
        vars(trainer)[trl_hooks.UNDO].callback(match.bind())
    return trainer


def _install(trainer: Any, kind: str) -> contextlib.ExitStack:
    """Closing the result undoes it."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(trl_gkd.installed(trainer) if kind in _GKD else _HOOKS[kind].installed())
        policy = unwrap(trainer.model)
        for model in trl_heads.models_of(trainer):
            # These refuse a head that lossd cannot reproduce.
            handed_over(model) if model is policy else linear_of(model)
        for name in _SCORING:
            if hasattr(trainer, name):
                undo.enter_context(replaced(trainer, name, _scoring(trainer, name, policy)))
        undo.enter_context(accumulation.summing_on_server(trainer))
        undo.enter_context(trl_metrics.reporting(trainer, _ROWS_PER_EXAMPLE.get(kind)))
        undo.enter_context(usage.checking_first_loss(trainer, "lossd.trl.attach"))
        return undo.pop_all()


def detach(trainer: TrainerT) -> TrainerT:
    """Undoes `attach`, if it was applied. Returns the trainer.

    A reference or a teacher whose own head is gone keeps its named one, for the next `attach`.
    """
    if trl_hooks.is_attached(trainer):
        vars(trainer).pop(trl_hooks.UNDO).close()
    return trainer


def _kind_of(trainer: Any) -> str:
    name, bases = type(trainer).__name__, trl_hooks.trl_bases(trainer)
    for kind in (base.__name__.removesuffix("Trainer") for base in bases):
        if kind in _REFUSED:
            raise InvalidArgumentError(
                f"trainer: got {name}, which {_REFUSED[kind]}, want one that has a fused head, "
                "such as SFTTrainer, DPOTrainer or DistillationTrainer; train it without lossd"
            )
        if kind in _HOOKS or kind in _GKD:
            return kind
    advice = "for Transformers' Trainer, call lossd.hf.patch(model)"
    raise InvalidArgumentError(
        f"trainer: got {name}, want one of TRL's {', '.join([*_HOOKS, *_GKD])} trainers; "
        + ("train it without lossd" if bases else advice)
    )


def _scoring(trainer: object, name: str, policy: Any) -> Callable[..., Any]:
    """Wraps a method so that the hooks, which all trainers share, use lossd while it runs."""
    method = getattr(trainer, name)
    # DPO and KTO run the reference model after the policy, unless they have its results already.
    borrows = getattr(trainer, "precompute_ref_logps", True)

    @functools.wraps(method)
    def scoring(*args: Any, **kwargs: Any) -> Any:
        with (
            showing_base(policy),  # also refuses an adapter that has been added since
            set_to(trl_hooks.policy, policy),
            set_to(tracing.may_borrow, borrows),
            trl_heads.in_use(trainer),
        ):
            return method(*args, **kwargs)

    return scoring
