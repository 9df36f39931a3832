"""PEFT's adapters on a head, as more columns of its hidden states and of its weight.

LoRA adds `(x A^T) B^T` to the logits, so `x A^T` joins the hidden states and `B` the weight.
Trainable tokens add `x (new rows - old rows)^T` to a few columns, so that joins the hidden states,
and the weight gets a one-hot column for each.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from lossd._trainers import zero3
from lossd._trainers.logits import Operands, Transform
from lossd.errors import InvalidArgumentError
from lossd.torch import Adapted

# The added columns are padded to a multiple of this, which keeps rows on whole cache lines.
_ALIGNMENT = 64
_ADDS_BIAS = "0.22"  # the first PEFT whose trainable tokens do
MERGE_ADVICE = (
    "move the head from `target_modules` to `modules_to_save`, or call `merge_and_unload()`"
)

# Columns for the hidden states, and as many for the weight.
_Columns = tuple[Tensor, Tensor]


def _is(module: object, path: str, name: str) -> bool:
    """Subclasses, such as those for quantised layers, have another `forward`."""
    return type(module) is getattr(sys.modules.get(path), name, None)


def _is_lora(module: object) -> bool:
    return _is(module, "peft.tuners.lora.layer", "Linear")


def wraps_tokens(module: object) -> bool:
    return _is(module, "peft.utils.other", "TrainableTokensWrapper")


def layer_of(module: Any) -> Any:
    """The PEFT layer of a head that has LoRA or trainable tokens, or else None."""
    layer = module.token_adapter if wraps_tokens(module) else module
    tokens = _is(layer, "peft.tuners.trainable_tokens.layer", "TrainableTokensLayer")
    return layer if tokens or _is_lora(layer) else None


def _active(layer: Any) -> list[str]:
    """The adapters that the layer's `forward` would add to its base."""
    if layer.disable_adapters or layer.merged:
        return []
    known = layer.lora_A if _is_lora(layer) else layer.trainable_tokens_delta
    return [name for name in layer.active_adapters if name in known]


def _has_hooks(module: nn.Module) -> bool:
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return not all(map(zero3.is_own_hook, hooks))


def problem(layer: Any) -> str | None:
    """Why lossd cannot reproduce the layer, if it cannot."""
    if _has_hooks(layer.base_layer):
        return "got a hook on the base of an adapter, which lossd would skip, want none; remove it"
    version = sys.modules["peft"].__version__
    if (
        not _is_lora(layer)
        and layer.base_layer.bias is not None
        and TorchVersion(version) < _ADDS_BIAS
    ):
        return (
            f"got trainable tokens on a head with a bias, which PEFT {version} leaves out of its "
            f"logits, want PEFT {_ADDS_BIAS} or later"
        )
    for name in _active(layer) if _is_lora(layer) else ():
        if name in layer.lora_variant:
            kind = type(layer.lora_variant[name]).__name__
            return f"got the LoRA variant {kind}, want plain LoRA; {MERGE_ADVICE}"
        up = layer.lora_B[name]
        if type(up) is not nn.Linear or _has_hooks(up):
            return (
                "got a LoRA matrix B that is wrapped or has a hook, as when it is sharded by "
                f"itself, want a plain Linear; shard it with the model's root, or {MERGE_ADVICE}"
            )
    return None


def operands(
    layer: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: Transform
) -> Operands:
    """Those of `transform(layer(hidden))`, given the weight and the bias of the layer's base."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as its `forward` would
    names = _active(layer)
    if not names:
        return transform.of(hidden, weight, bias)
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    if _is_lora(layer):
        parts = [_lora(layer, name, hidden) for name in names]
        for name in names:
            if (own := layer.lora_B[name].bias) is not None:
                bias = own * layer.scaling[name] + (0 if bias is None else bias)
    else:
        layer._check_overlapping_tokens(names)
        parts = [_tokens(layer, name, hidden.to(dtype), weight) for name in names]

    padding = -sum(of_weight.shape[1] for _, of_weight in parts) % _ALIGNMENT
    parts.append((hidden.new_zeros(*hidden.shape[:-1], padding), weight.new_zeros(1, padding)))
    wider = torch.cat([hidden.to(dtype), *(of_hidden.to(dtype) for of_hidden, _ in parts)], -1)
    # An fp32 matrix stays so, and its gradient is then not rounded.
    adapter = torch.cat([of_weight.expand(len(weight), -1) for _, of_weight in parts], -1)
    plain = transform.of(wider, weight, bias)
    assert isinstance(plain.weight, Tensor)
    return plain._replace(weight=Adapted(plain.weight, adapter[: len(plain.weight)]))


def _lora(layer: Any, name: str, hidden: Tensor) -> _Columns:
    down = layer.lora_A[name]
    x = layer._cast_input_dtype(hidden, down.weight.dtype)
    return down(layer.lora_dropout[name](x)) * layer.scaling[name], layer.lora_B[name].weight


def _tokens(layer: Any, name: str, hidden: Tensor, weight: Tensor) -> _Columns:
    """`hidden` has the compute type."""
    tokens = torch.tensor(layer.token_indices[name], device=weight.device)
    if len(tokens.unique()) < len(tokens):
        raise InvalidArgumentError("trainable_token_indices: got an id twice, want each once")
    new, old = layer.trainable_tokens_delta[name].to(weight), weight[tokens]
    with torch.autocast(hidden.device.type, enabled=False):
        change = hidden.float() @ (new.to(hidden).float() - old.to(hidden).float()).T
    one_hot = weight.new_zeros(len(weight), len(tokens))
    one_hot[tokens, torch.arange(len(tokens), device=weight.device)] = 1
    if hidden.dtype == torch.float32:
        return change, one_hot
    # A change may be as large as a logit, so a second column carries what 16 bits round off.
    rounded_off = (change - change.to(hidden).float()).detach()
    return torch.cat([change, rounded_off], -1), one_hot.repeat(1, 2)
