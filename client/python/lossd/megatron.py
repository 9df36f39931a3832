"""Computes the loss of a Megatron-Core model without its logits. See docs/megatron.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup

from lossd._trainers.patching import replaced
from lossd.errors import InvalidArgumentError
from lossd.torch import logprobs
from lossd.torch._compiler import uncompiled

__all__ = ["gather_sequence", "output_processor"]


@uncompiled
def output_processor(
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    labels: Tensor | None,
    config: Any,
    loss_mask: Tensor | None = None,
    scale_logits: Callable[[Tensor], Tensor] | None = None,
    **unused: object,
) -> Tensor:
    """For `model(..., labels=labels, output_processor=output_processor)`.

    Returns each token's cross-entropy, [batch, sequence] float32, as the model itself would. Tokens
    with a negative label or a `loss_mask` of 0 are not computed, and get 0.
    """
    if labels is None:
        raise InvalidArgumentError(
            "labels: got None, want [batch, sequence] ids; for logits, leave out output_processor"
        )
    _require_plain_layer(output_layer, config)
    scale = 1.0 if scale_logits is None else _factor_of(scale_logits)
    live = labels >= 0 if loss_mask is None else (labels >= 0) & (loss_mask != 0)
    losses = []

    def forward(hidden: Tensor, weight: Tensor | None = None) -> tuple[Tensor, None]:
        weight = _weight_of(output_layer, weight)
        bias = None if output_layer.skip_bias_add else output_layer.bias
        if output_layer.sequence_parallel:
            hidden = gather_sequence(hidden, group=output_layer.tp_group)
        # Megatron's hidden states are [sequence, batch, H].
        group = sharded_over(output_layer.tp_group)
        out = logprobs(hidden, weight, labels.T, bias, live.T, logit_scale=scale, vocab_group=group)
        assert out.logp is not None
        losses.append((0 - out.logp).T.contiguous())
        return losses[0], None

    # The layer is called, as its hooks finish the distributed optimiser's gather of its weight.
    with replaced(output_layer, "forward", forward):
        returned, _ = output_layer(hidden_states, weight=output_weight)
    if returned.data_ptr() != losses[0].data_ptr() or _was_changed(returned):
        raise InvalidArgumentError(
            "output_layer: got a hook that changes its logits, which lossd never forms, want none"
        )
    result: Tensor = returned
    return result


def gather_sequence(hidden: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """All ranks' rows. Their gradient is only split again, as lossd has summed it already."""
    whole: Tensor = tensor_parallel.gather_from_sequence_parallel_region(
        hidden, tensor_parallel_output_grad=False, group=group
    )
    return whole


def sharded_over(group: ProcessGroup | None) -> ProcessGroup | None:
    """The `vocab_group` for a tensor-parallel group. One rank needs none, and may use a server."""
    return group if group is not None and group.size() > 1 else None


def _was_changed(tensor: Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def _require_plain_layer(layer: Any, config: Any) -> None:
    plain = tensor_parallel.ColumnParallelLinear.forward
    if getattr(layer.forward, "__func__", None) is not plain or layer.disable_grad_reduce:
        raise InvalidArgumentError(
            f"output_layer: got {type(layer).__name__} with a forward pass of its own, which lossd "
            "would skip, want a plain ColumnParallelLinear, without an adapter or quantisation"
        )
    if config.defer_embedding_wgrad_compute:
        raise InvalidArgumentError(
            "defer_embedding_wgrad_compute: got True, want False, as it would store the gradient "
            "of the logits"
        )


def _weight_of(layer: Any, tied: Tensor | None) -> Tensor:
    weight: Any = layer.weight if tied is None else tied
    want = [layer.output_size_per_partition, layer.input_size]
    if list(weight.shape) != want:
        raise InvalidArgumentError(
            f"output_layer.weight.shape: got {list(weight.shape)}, want {want}, sharded by tensor "
            "parallelism alone"
        )
    if layer.gradient_accumulation_fusion:
        # Multi-token prediction runs the layer too, which then adds to `main_grad` itself. Without
        # this flag, Megatron's DDP would drop the gradient that comes from lossd through autograd.
        weight.zero_out_wgrad = True
    result: Tensor = weight
    return result


def _factor_of(scale_logits: Callable[[Tensor], Tensor]) -> float:
    """Reads muP's multiplier off a few logits."""
    logits = torch.tensor([1.0, -2.0, 1024.0], dtype=torch.float64, device="cpu")
    scaled = scale_logits(logits.clone())
    factor = float(scaled[0])
    if scaled.requires_grad or not torch.equal(scaled, factor * logits):
        raise InvalidArgumentError(
            "scale_logits: got a function that does more than multiply by a constant, want one "
            "that does not; call lossd.torch.logprobs from an output processor of your own"
        )
    return factor
