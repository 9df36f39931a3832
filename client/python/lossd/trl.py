"""Computes a TRL trainer's log-probabilities or divergences with lossd. See docs/trl.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from lossd._trainers import head, trl_gkd, trl_hooks, trl_metrics, usage
from lossd._trainers.patching import replaced, set_to
from lossd.errors import InvalidArgumentError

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
_ROWS_PER_EXAMPLE = {"DPO": 2, "KTO": 1}
# The methods in which a trainer scores tokens. Each trainer has some of them.
_SCORING = ("compute_loss", "_get_per_token_logps_and_entropies", "compute_ref_log_probs")


def attach(trainer: TrainerT) -> TrainerT:
    """Makes a trainer of TRL use lossd, and returns it. docs/trl.md lists those that can.

    Other trainers in the process are unaffected. The trainer still applies its own formula, and
    its metrics go to `lossd.report` after each optimiser step. Raises `InvalidArgumentError` for a
    release of TRL, a trainer or a head that is not supported. Warns at the first step if the
    trainer's loss turns out not to come from lossd.
    """
    if trl_hooks.is_attached(trainer):
        return trainer
    kind = _kind_of(trainer)
    with contextlib.ExitStack() as undo:
        undo.enter_context(trl_gkd.installed(trainer) if kind in _GKD else _HOOKS[kind].installed())
        policy = _checked_policy(trainer)
        for name in _SCORING:
            if hasattr(trainer, name):
                undo.enter_context(replaced(trainer, name, _scoring(trainer, name, policy)))
        undo.enter_context(trl_metrics.reporting(trainer, _ROWS_PER_EXAMPLE.get(kind)))
        undo.enter_context(usage.checking_first_loss(trainer, "lossd.trl.attach"))
        vars(trainer)[trl_hooks.UNDO] = undo.pop_all()
    return trainer


def detach(trainer: TrainerT) -> TrainerT:
    """Undoes `attach`, if it was applied. Returns the trainer."""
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


def _checked_policy(trainer: Any) -> Any:
    """The model in training, once every head of the trainer is known to be usable."""
    if getattr(trainer.args.deepspeed_plugin, "zero_stage", None) == 3:
        raise InvalidArgumentError(
            f"deepspeed: got ZeRO-3, want a head that is not partitioned; {head.ZERO3_ADVICE}"
        )
    if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
        raise InvalidArgumentError(trl_hooks.TRUNCATED_SAMPLING)
    if getattr(trainer.args, "score_centering", False):
        raise InvalidArgumentError(trl_hooks.SCORE_CENTERING)
    others = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    for model in (trainer.model, *others, *getattr(trainer, "teacher_models", {}).values()):
        if model is not None:
            head.linear_of(head.unwrap(model))
    return head.unwrap(trainer.model)


def _scoring(trainer: object, name: str, policy: Any) -> Callable[..., Any]:
    """Wraps a method so that the hooks, which all trainers share, use lossd while it runs."""
    method = getattr(trainer, name)

    @functools.wraps(method)
    def scoring(*args: Any, **kwargs: Any) -> Any:
        head.linear_of(policy)  # an adapter may have been added since
        with set_to(trl_hooks.policy, policy):
            return method(*args, **kwargs)

    return scoring
