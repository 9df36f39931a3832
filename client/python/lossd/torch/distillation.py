"""Distillation through the student's head. docs/losses.md has the formulas.

`compiled`, `chunk_size` and `accum_dtype` are accepted for Liger-Kernel's sake and have no effect.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lossd.torch._module import LossModule
from lossd.torch._step import InputNames, Weight

_MODELS = (
    InputNames("student_input", "student_weight", "student_bias"),
    InputNames("teacher_input", "teacher_weight", "teacher_bias"),
)


class _SoftAndHardLoss(LossModule):
    _models = _MODELS

    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            weight_hard_loss=weight_hard_loss,
            weight_soft_loss=weight_soft_loss,
            beta=beta,
            ignore_index=ignore_index,
            temperature=temperature,
        )
        self.return_soft_hard_loss = return_soft_hard_loss

    def forward(
        self,
        student_input: Tensor,
        student_weight: Weight,
        teacher_input: Tensor,
        teacher_weight: Weight,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """Returns the loss, or (loss, soft_loss, hard_loss) with `return_soft_hard_loss`."""
        out = self._run(
            student_input=student_input,
            student_weight=student_weight,
            teacher_input=teacher_input,
            teacher_weight=teacher_weight,
            true_labels=true_labels,
            student_bias=student_bias,
            teacher_bias=teacher_bias,
        )
        if self.return_soft_hard_loss:
            return out["loss"], out["soft_loss"], out["hard_loss"]
        return out["loss"]


class FusedLinearJSDLoss(_SoftAndHardLoss):
    """Jensen-Shannon divergence from the teacher, plus cross-entropy on the labels."""

    _kind = "distil_jsd"


class FusedLinearCosineSimilarityLoss(_SoftAndHardLoss):
    """Cosine distance from the teacher's logits, plus cross-entropy on the labels."""

    _kind = "distil_cosine"


class FusedLinearJSD(LossModule):
    """Jensen-Shannon divergence from the teacher alone. `shift_labels` only masks."""

    _kind = "linear_jsd"
    _models = _MODELS

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group, jsd_beta=jsd_beta, ignore_index=ignore_index, temperature=temperature
        )

    def forward(
        self,
        student_input: Tensor,
        student_weight: Weight,
        teacher_input: Tensor,
        teacher_weight: Weight,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        return self._run(
            student_input=student_input,
            student_weight=student_weight,
            teacher_input=teacher_input,
            teacher_weight=teacher_weight,
            shift_labels=shift_labels,
        )["loss"]


class FusedLinearKLDivLoss(LossModule):
    """KL divergence from the given probabilities `target` [N, V]. `shift_labels` only masks."""

    _kind = "linear_kl_div"
    _models = _MODELS[:1]

    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = 1e-10,
        accum_dtype: torch.dtype | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            reduction=reduction,
            ignore_index=ignore_index,
            temperature=temperature,
            eps=eps,
        )

    def forward(
        self,
        student_input: Tensor,
        student_weight: Weight,
        target: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        return self._run(
            student_input=student_input,
            student_weight=student_weight,
            target=target,
            shift_labels=shift_labels,
        )["loss"]


class FusedLinearTopKDistillationLoss(LossModule):
    """Jensen-Shannon divergence from a teacher's top-k tokens, with the rest as one more bucket.

    `beta` 0 gives KL(teacher, student) and 1 gives KL(student, teacher). `temperature` applies to
    the student alone, so store the teacher's log-probabilities at the same one.
    """

    _kind = "top_k_distillation"
    _models = _MODELS[:1]

    def __init__(
        self,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        reduction: str = "mean",
        eps: float = 1e-10,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            beta=beta,
            ignore_index=ignore_index,
            temperature=temperature,
            reduction=reduction,
            eps=eps,
        )

    def forward(
        self,
        student_input: Tensor,
        student_weight: Weight,
        teacher_ids: Tensor,
        teacher_logp: Tensor,
        shift_labels: Tensor | None = None,
        student_bias: Tensor | None = None,
        teacher_rest_logp: Tensor | None = None,
    ) -> Tensor:
        """`teacher_ids` and `teacher_logp` are [..., K]; an id of -1 pads. The labels only mask."""
        return self._run(
            student_input=student_input,
            student_weight=student_weight,
            teacher_ids=teacher_ids,
            teacher_logp=teacher_logp,
            shift_labels=shift_labels,
            student_bias=student_bias,
            teacher_rest_logp=teacher_rest_logp,
        )["loss"]
