"""Cross-entropy, through a head or on given logits. docs/losses.md has the formulas."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lossd.errors import InvalidArgumentError
from lossd.torch._module import LossModule
from lossd.torch._step import InputNames, Weight


@dataclasses.dataclass
class CrossEntropyOutput:
    """Returned when any `return_*` option is set. Fields that were not asked for are None."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def _result(outputs: dict[str, Tensor]) -> Tensor | CrossEntropyOutput:
    return outputs["loss"] if len(outputs) == 1 else CrossEntropyOutput(**outputs)


class FusedLinearCrossEntropyLoss(LossModule):
    """Cross-entropy through the head. `accum_dtype` has no effect: sums are always float32."""

    _kind = "linear_cross_entropy"
    _tensor_options = ("ce_weight",)

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            ignore_index=ignore_index,
            lse_square_scale=lse_square_scale,
            label_smoothing=label_smoothing,
            reduction=reduction,
            softcap=softcap,
            return_z_loss=return_z_loss,
            use_token_scaling=use_token_scaling,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
        )
        self.ce_weight = ce_weight

    def forward(
        self,
        lin_weight: Weight,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor | CrossEntropyOutput:
        return _result(
            self._run(
                lin_weight=lin_weight,
                _input=_input,
                target=target,
                bias=bias,
                ce_weight=self.ce_weight,
            )
        )


class CrossEntropyLoss(LossModule):
    """Cross-entropy of [N, V] logits, which are left unchanged.

    `loss_dtype` and `in_place` have no effect: the loss is always float32, and no backward pass
    needs a second [N, V] matrix.
    """

    _kind = "cross_entropy"
    _tensor_options = ("weight",)

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        if loss_dtype not in (None, torch.float32):
            raise InvalidArgumentError(f"loss_dtype: got {loss_dtype}, want None or torch.float32")
        super().__init__(
            ignore_index=ignore_index,
            lse_square_scale=lse_square_scale,
            label_smoothing=label_smoothing,
            reduction=reduction,
            softcap=softcap,
            return_z_loss=return_z_loss,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
        )
        self.weight = weight

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        return _result(self._run(_input=_input, target=target, weight=self.weight))


class FusedCETVDLoss(LossModule):
    """Each token's cross-entropy and total variation distance from a teacher, on [N, V] logits."""

    _kind = "ce_tvd"
    _models = (InputNames("student_logits"),)
    _differentiable = ("ce", "tvd")

    def __init__(self, ignore_index: int = -100) -> None:
        super().__init__(ignore_index=ignore_index)

    def forward(
        self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns (ce, tvd), both [N], differentiable and 0 where masked."""
        out = self._run(student_logits=student_logits, teacher_logits=teacher_logits, target=target)
        return out["ce"], out["tvd"]
