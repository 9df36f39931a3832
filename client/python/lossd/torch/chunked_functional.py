"""The loss classes as functions, with the arguments of `liger_kernel.chunked_loss.functional`.

Each has the name that it has there, less `liger_`. docs/losses.md has the formulas.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lossd.torch._compiler import uncompiled
from lossd.torch._module import Result, Returning
from lossd.torch._step import Weight
from lossd.torch.distillation import FusedLinearCosineSimilarityLoss, FusedLinearJSDLoss
from lossd.torch.grpo import FusedLinearGRPOLoss
from lossd.torch.preference import (
    FusedLinearCPOLoss,
    FusedLinearDPOLoss,
    FusedLinearKTOLoss,
    FusedLinearORPOLoss,
    FusedLinearSimPOLoss,
)

LossAndMetrics = tuple[Tensor, tuple[Tensor, ...]]


def _apply(kind: Callable[..., Returning[Result]], arguments: Mapping[str, Any]) -> Result:
    """Splits a function's arguments into a module's options and the inputs of its call."""
    inputs = {"lin_weight" if name == "weight" else name: x for name, x in arguments.items()}
    options = {n: inputs.pop(n) for n in inspect.signature(kind).parameters if n in inputs}
    return kind(**options).forward(**inputs)


@uncompiled
def fused_linear_grpo(
    _input: Tensor,
    weight: Weight,
    selected_token_ids: Tensor,
    attention_mask: Tensor,
    advantages: Tensor,
    bias: Tensor | None = None,
    ref_per_token_logps: Tensor | None = None,
    old_per_token_logps: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Weight | None = None,
    ref_bias: Tensor | None = None,
    beta: float = 0.04,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    temperature: float = 1.0,
    compiled: bool = True,
    use_ref_model: bool = True,
    chunk_size: int = 1,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
    num_items_in_batch: Tensor | float | None = None,
) -> LossAndMetrics:
    """`FusedLinearGRPOLoss`."""
    return _apply(FusedLinearGRPOLoss, locals())


@uncompiled
def fused_linear_dpo(
    _input: Tensor,
    weight: Weight,
    target: Tensor,
    bias: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Weight | None = None,
    ref_bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compute_nll_loss: bool = False,
    compiled: bool = True,
    use_ref_model: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    discopop_tau: float = 0.05,
    alpha: float = 1.0,
) -> LossAndMetrics:
    """`FusedLinearDPOLoss`."""
    return _apply(FusedLinearDPOLoss, locals())


@uncompiled
def fused_linear_cpo(
    _input: Tensor,
    weight: Weight,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    compute_nll_loss: bool = True,
    compiled: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
) -> LossAndMetrics:
    """`FusedLinearCPOLoss`."""
    return _apply(FusedLinearCPOLoss, locals())


@uncompiled
def fused_linear_simpo(
    _input: Tensor,
    weight: Weight,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    compute_nll_loss: bool = False,
    compiled: bool = True,
    gamma: float = 0.5,
    chunk_size: int = 1,
) -> LossAndMetrics:
    """`FusedLinearSimPOLoss`, but with another default `compute_nll_loss`."""
    return _apply(FusedLinearSimPOLoss, locals())


@uncompiled
def fused_linear_orpo(
    _input: Tensor,
    weight: Weight,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compute_nll_loss: bool = True,
    nll_target: Tensor | None = None,
    compiled: bool = True,
    chunk_size: int = 1,
) -> LossAndMetrics:
    """`FusedLinearORPOLoss`."""
    return _apply(FusedLinearORPOLoss, locals())


@uncompiled
def fused_linear_kto(
    _input: Tensor,
    weight: Weight,
    target: Tensor,
    preference_labels: Tensor,
    bias: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Weight | None = None,
    ref_bias: Tensor | None = None,
    kl: Tensor | float | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compiled: bool = True,
    use_ref_model: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
) -> LossAndMetrics:
    """`FusedLinearKTOLoss`, but with another default `use_ref_model`."""
    return _apply(FusedLinearKTOLoss, locals())


@uncompiled
def fused_linear_jsd(
    student_input: Tensor,
    student_weight: Weight,
    teacher_input: Tensor,
    teacher_weight: Weight,
    true_labels: Tensor,
    student_bias: Tensor | None,
    teacher_bias: Tensor | None,
    weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5,
    beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    compiled: bool = True,
    chunk_size: int = 1024,
    return_soft_hard_loss: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`FusedLinearJSDLoss`."""
    return _apply(FusedLinearJSDLoss, locals())


@uncompiled
def fused_linear_cosine(
    student_input: Tensor,
    student_weight: Weight,
    teacher_input: Tensor,
    teacher_weight: Weight,
    true_labels: Tensor,
    student_bias: Tensor | None,
    teacher_bias: Tensor | None,
    weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5,
    beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    compiled: bool = True,
    chunk_size: int = 1024,
    return_soft_hard_loss: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`FusedLinearCosineSimilarityLoss`."""
    return _apply(FusedLinearCosineSimilarityLoss, locals())
