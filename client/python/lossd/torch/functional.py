"""The loss classes as functions, with the arguments of `liger_kernel.transformers.functional`.

Each has the name that it has there, less `liger_`. docs/losses.md has the formulas.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lossd.errors import LossdWarning
from lossd.torch._compiler import uncompiled
from lossd.torch._module import Result, Returning
from lossd.torch._step import Weight
from lossd.torch.cross_entropy import (
    CrossEntropyLoss,
    CrossEntropyOutput,
    FusedLinearCrossEntropyLoss,
)
from lossd.torch.distillation import FusedLinearJSD, FusedLinearKLDivLoss
from lossd.torch.divergences import JSD, KLDIVLoss, TVDLoss
from lossd.torch.score_centering import FusedLinearScoreCenteringLoss, ISCorrection


def _build(
    kind: Callable[..., Returning[Result]], arguments: Mapping[str, Any]
) -> Callable[..., Result]:
    """The `forward` of a module with those of a function's arguments that are its options."""
    names = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in arguments.items() if name in names}).forward


def _warn_of_legacy_reduction(size_average: bool | None, reduce: bool | None) -> None:
    """In PyTorch's functions these override `reduction`. In Liger-Kernel's they do not."""
    if size_average is False or reduce is False:
        message = "size_average, reduce: unread, because `reduction` alone decides"
        warnings.warn(message, LossdWarning, stacklevel=4)


@uncompiled
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    """`CrossEntropyLoss`."""
    _warn_of_legacy_reduction(size_average, reduce)
    return _build(CrossEntropyLoss, locals())(input, target)


@uncompiled
def fused_linear_cross_entropy(
    input: Tensor,
    weight: Weight,
    target: Tensor,
    bias: Tensor | None = None,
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
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    """`FusedLinearCrossEntropyLoss`. `chunk_mem_const` has no effect: the workspace sets sizes."""
    return _build(FusedLinearCrossEntropyLoss, locals())(weight, input, target, bias)


@uncompiled
def fused_linear_jsd(
    student_input: Tensor,
    student_weight: Weight,
    teacher_input: Tensor,
    teacher_weight: Weight,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """`FusedLinearJSD`."""
    module = _build(FusedLinearJSD, locals())
    return module(student_input, student_weight, teacher_input, teacher_weight, shift_labels)


@uncompiled
def fused_linear_kl_div(
    student_input: Tensor,
    student_weight: Weight,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    temperature: float = 1.0,
    eps: float = 1e-10,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """`FusedLinearKLDivLoss`."""
    module = _build(FusedLinearKLDivLoss, locals())
    return module(student_input, student_weight, target, shift_labels)


@uncompiled
def fused_linear_score_centering(
    _input: Tensor,
    weight: Weight,
    selected_token_ids: Tensor,
    attention_mask: Tensor,
    advantages: Tensor,
    sampler_token_logps: Tensor,
    sampler_topk_ids: Tensor,
    sampler_topk_logps: Tensor,
    bias: Tensor | None = None,
    score_center: bool = True,
    correction: ISCorrection | None = None,
    temperature: float = 1.0,
    eps: float = 1e-6,
    num_items_in_batch: Tensor | float | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """`FusedLinearScoreCenteringLoss`."""
    module = FusedLinearScoreCenteringLoss(score_center, correction, temperature, eps)
    tokens = selected_token_ids, attention_mask, advantages
    sampler = sampler_token_logps, sampler_topk_ids, sampler_topk_logps
    return module.forward(_input, weight, *tokens, *sampler, bias, num_items_in_batch)


@uncompiled
def jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> Tensor:
    """`JSD` of the log-probabilities `input` from those of `target`."""
    return JSD(beta, ignore_index).forward(input, target, shift_labels)


@uncompiled
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """`KLDIVLoss`."""
    _warn_of_legacy_reduction(size_average, reduce)
    return KLDIVLoss(eps, reduction=reduction, log_target=log_target).forward(input, target)


@uncompiled
def tvd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """`TVDLoss`, but with another default `reduction`."""
    return TVDLoss(reduction, ignore_index).forward(input, target, shift_labels)
