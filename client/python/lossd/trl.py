"""Computes a TRL trainer's log-probabilities or divergences with lossd. See docs/trl.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lossd._trainers import head, trl_hooks
from lossd._trainers.patching import holding, replaced
from lossd._trainers.trl_metrics import StepMetrics
from lossd.errors import InvalidArgumentError

__all__ = ["attach", "detach"]

TrainerT = TypeVar("TrainerT")

_TRAINERS = ("GRPO", "RLOO", "DPO", "KTO", "SFT", "Distillation")
# The methods in which a trainer scores tokens. Each trainer has some of them.
_SCORING = ("compute_loss", "_get_per_token_logps_and_entropies", "compute_ref_log_probs")
_UNDO = "_lossd_undo"


def attach(trainer: TrainerT) -> TrainerT:
    """Makes a GRPO, RLOO, DPO, KTO, SFT or distillation trainer of TRL use lossd. Returns it.

    Other trainers in the process are unaffected. The trainer still applies its own formula, and
    its metrics go to `lossd.report` after each optimiser step. Raises `InvalidArgumentError` for a
    release of TRL, a trainer or a head that is not supported.
    """
    if _UNDO in getattr(trainer, "__dict__", ()):
        return trainer
    hook = trl_hooks.DIVERGENCE if _kind_of(trainer) == "Distillation" else trl_hooks.LOGPROBS
    with contextlib.ExitStack() as undo:
        undo.enter_context(hook.installed())
        policy = _checked_policy(trainer)
        for name in _SCORING:
            if hasattr(trainer, name):
                undo.enter_context(replaced(trainer, name, _scoring(trainer, name, policy)))
        undo.enter_context(_reporting(trainer))
        vars(trainer)[_UNDO] = undo.pop_all()
    return trainer


def detach(trainer: TrainerT) -> TrainerT:
    """Undoes `attach`, if it was applied. Returns the trainer."""
    if _UNDO in getattr(trainer, "__dict__", ()):
        vars(trainer).pop(_UNDO).close()
    return trainer


def _kind_of(trainer: object) -> str:
    for base in type(trainer).__mro__:
        kind = base.__name__.removesuffix("Trainer")
        if kind in _TRAINERS and base.__module__.startswith("trl."):
            return kind
    raise InvalidArgumentError(
        f"trainer: got {type(trainer).__name__}, want one of TRL's {', '.join(_TRAINERS)} "
        "trainers; for Transformers' Trainer, call lossd.hf.patch(model)"
    )


def _checked_policy(trainer: Any) -> Any:
    """The model in training, once every head of the trainer is known to be usable."""
    if getattr(trainer.args.deepspeed_plugin, "zero_stage", None) == 3:
        raise InvalidArgumentError(
            f"deepspeed: got ZeRO-3, want a head that is not partitioned; {head.ZERO3_ADVICE}"
        )
    if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
        raise InvalidArgumentError(trl_hooks.TRUNCATED_SAMPLING)
    others = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    for model in (trainer.model, *others, *getattr(trainer, "teacher_models", {}).values()):
        if model is not None:
            head.linear_of(head.unwrap(model))
    return head.unwrap(trainer.model)


def _scoring(trainer: object, name: str, policy: Any) -> Callable[..., Any]:
    method = getattr(trainer, name)

    @functools.wraps(method)
    def scoring(*args: Any, **kwargs: Any) -> Any:
        head.linear_of(policy)  # an adapter may have been added since
        with holding(trl_hooks.policy, policy):
            return method(*args, **kwargs)

    return scoring


@contextlib.contextmanager
def _reporting(trainer: Any) -> Iterator[None]:
    metrics = StepMetrics(trainer)
    compute_loss, training_step = trainer.compute_loss, trainer.training_step

    @functools.wraps(compute_loss)
    def counting(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        metrics.count(inputs)
        return compute_loss(model, inputs, *args, **kwargs)

    @functools.wraps(training_step)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        return metrics.record(lambda: training_step(*args, **kwargs))

    with replaced(trainer, "compute_loss", counting), replaced(trainer, "training_step", reporting):
        yield
