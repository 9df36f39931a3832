"""Serves TRL's GKD and GOLD trainers, which have no fused head.

Both run the student and the teacher, and hand their logits to `self.generalized_jsd_loss`. So the
two models run with their logits deferred, and that method is replaced by one on `divergence`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lossd._trainers import head
from lossd._trainers.deferral import Deferral
from lossd._trainers.logits import DeferredLogits, Operands
from lossd._trainers.patching import replaced, require_parameters
from lossd._trainers.trl_hooks import RELEASE_ADVICE, divergence_of
from lossd.errors import InvalidArgumentError

_PARAMETERS = ("teacher_logits", "labels", "beta", "temperature", "reduction")
_KNOWN = [  # GOLD's, then GKD's
    (*_PARAMETERS, "logits_are_probs", "num_items_in_batch"),
    (*_PARAMETERS, "num_items_in_batch"),
]


class _OutputDeferral(Deferral):
    """For logits that the model returns still deferred."""

    def _parameters(self) -> tuple[Tensor, ...]:
        return tuple(each.view_as(each) for each in head.parts_of(self.model).outer.parameters())


@contextlib.contextmanager
def installed(trainer: Any) -> Iterator[None]:
    _check(trainer)
    with replaced(trainer, "compute_loss", _with_deferred_logits(trainer, trainer.compute_loss)):
        yield


def _check(trainer: Any) -> None:
    name, formula = type(trainer).__name__, trainer.generalized_jsd_loss
    if not formula.__module__.startswith("trl."):
        raise InvalidArgumentError(
            f"trainer: got a {name} with its own `generalized_jsd_loss`, which lossd would skip, "
            "want TRL's; train it without lossd"
        )
    require_parameters("trl", formula, _KNOWN, RELEASE_ADVICE)
    if getattr(trainer, "use_uld_loss", False) or getattr(trainer, "xtoken_loss_fn", None):
        raise InvalidArgumentError(
            f"trainer: got a {name} with the ULD or X-Token loss, which need the full logits, want "
            "the Jensen-Shannon divergence; train it without lossd"
        )
    # The loss is computed after the forward passes, when the heads may have been sharded again.
    if trainer.is_fsdp_enabled or getattr(trainer.args.deepspeed_plugin, "zero_stage", None) == 3:
        raise InvalidArgumentError(
            f"trainer: got a {name} under FSDP or ZeRO-3, want one under DDP or on one device; "
            "under those, use TRL's DistillationTrainer"
        )


def _with_deferred_logits(trainer: Any, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(trainer.generalized_jsd_loss)

    def formula(*args: Any, **kwargs: Any) -> Tensor:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        return _generalized_jsd_loss(**arguments.arguments)

    @functools.wraps(compute_loss)
    def deferred(
        model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if return_outputs:  # for `compute_metrics`, which reads the logits
            return compute_loss(model, inputs, True, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            for each in {head.unwrap(model), head.unwrap(trainer.teacher_model)}:
                stack.enter_context(_OutputDeferral(each).activate())
            stack.enter_context(replaced(trainer, "generalized_jsd_loss", formula))
            return compute_loss(model, inputs, False, *args, **kwargs)

    return deferred


def _generalized_jsd_loss(
    student_logits: DeferredLogits,
    teacher_logits: DeferredLogits,
    labels: Tensor | None,
    beta: float,
    temperature: float,
    reduction: str,
    num_items_in_batch: Tensor | float | None,
    logits_are_probs: bool = False,
) -> Tensor:
    if reduction != "batchmean" or logits_are_probs:
        student_logits.refuse("a divergence with `logits_are_probs` or another `reduction`")
    mask = None if labels is None else labels != -100
    per_token = _divergence(student_logits, teacher_logits, mask, beta, temperature)
    if num_items_in_batch is None:
        num_items_in_batch = max(len(per_token), 1) if mask is None else mask.sum().clamp(min=1)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(per_token.device)
    return per_token.sum() / num_items_in_batch


def _divergence(
    student: DeferredLogits,
    teacher: DeferredLogits,
    mask: Tensor | None,
    beta: float,
    temperature: float,
) -> Tensor:
    def with_student(own: Operands) -> tuple[Tensor, ...]:
        def with_teacher(other: Operands) -> tuple[Tensor, ...]:
            def moved(value: Any) -> Any:
                return value.to(own.hidden.device) if isinstance(value, Tensor) else value

            return divergence_of(own, Operands(*map(moved, other)), moved(mask), beta, temperature)

        return head.with_weights(teacher.model, teacher.hidden, teacher.transform, with_teacher)

    with student.autocast():
        return head.with_weights(student.model, student.hidden, student.transform, with_student)[0]
