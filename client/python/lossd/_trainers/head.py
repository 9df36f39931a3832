"""Finds the `Linear` that makes a Hugging Face model's logits, and reaches its whole weight."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lossd._trainers.patching import replaced
from lossd.errors import InvalidArgumentError

ZERO3_ADVICE = "use ZeRO stage 2 or FSDP, which keep the head whole during both passes"


def _is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: a class that was never imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(tensor: Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_fsdp2_unit(module: nn.Module) -> bool:
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def unwrap(model: object) -> Any:
    """The Transformers model inside torch.compile, DDP, FSDP, DeepSpeed and PEFT."""
    while isinstance(model, nn.Module):
        if _is_instance(model, "peft", "PeftModel"):
            model = model.get_base_model()  # type: ignore[operator]
        elif _is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
            return model
        else:
            inner = [
                child
                for name, child in model.named_children()
                if name in ("module", "_orig_mod", "_fsdp_wrapped_module")
            ]
            if not inner:
                break
            model = inner[0]
    raise InvalidArgumentError(
        f"model: got {type(model).__name__}, want a Transformers model; "
        "for any other, call the classes of lossd.torch"
    )


def linear_of(model: Any) -> nn.Linear:
    """The head in use now, which PEFT's `modules_to_save` swaps along with the adapter."""
    head = model.get_output_embeddings()
    if _is_instance(head, "peft.utils.other", "ModulesToSaveWrapper"):
        active = [] if head.disable_adapters else head.active_adapters
        saved = bool(active) and all(name in head.modules_to_save for name in active)
        head = head.modules_to_save[active[0]] if saved else head.original_module
    problem = _problem(head)
    if problem:
        raise InvalidArgumentError(f"the head of {type(model).__name__}: {problem}")
    assert isinstance(head, nn.Linear)
    return head


def shape_of(model: Any) -> tuple[int, int]:
    """V and H. A `Linear`'s own attributes go stale when it is given another weight."""
    linear = linear_of(model)
    shape = linear.weight.shape  # flat between FSDP's passes
    return (shape[0], shape[1]) if len(shape) == 2 else (linear.out_features, linear.in_features)


def _problem(head: Any) -> str | None:
    if head is None:
        return "got none, want a language model with one, such as AutoModelForCausalLM gives"
    kind = f"{type(head).__module__}.{type(head).__name__}"
    if kind.startswith("peft."):
        return (
            f"got an adapter ({kind}), which would never be trained, want a plain Linear; move the "
            "head from `target_modules` to `modules_to_save`, or call `merge_and_unload()`"
        )
    unquantised = "leave the head out of quantisation, as with `modules_to_not_convert`"
    if type(head).forward is not nn.Linear.forward:
        return f"got {kind}, want a plain torch.nn.Linear; {unquantised}, and do not wrap it"
    weight = head.weight
    if hasattr(weight, "ds_id") or (weight.numel() == 0 and not hasattr(weight, "_fsdp_flattened")):
        return f"got a ZeRO-3 placeholder, want the whole weight; {ZERO3_ADVICE}"
    is_plain = type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_dtensor(weight)
    if not is_plain or not weight.is_floating_point() or weight.element_size() < 2:
        return (
            f"got a quantised weight ({type(weight).__name__} of {weight.dtype}), "
            f"want float32, bfloat16 or float16; {unquantised}"
        )
    return None


def through_head(
    model: Any,
    hidden: Tensor,
    compute: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, ...]],
) -> tuple[Tensor, ...]:
    """Returns `compute(hidden, weight, bias)`.

    A head that is an FSDP2 unit is called for this, with `compute` as its forward pass. FSDP2 then
    gathers the weight for both passes and averages its gradient, as for any layer.
    """
    linear = linear_of(model)
    results: list[Tensor] = []

    def forward(hidden: Tensor) -> tuple[Tensor, ...]:
        results.extend(compute(hidden.to(linear.weight.device), linear.weight, linear.bias))
        return tuple(results)

    unit = fsdp2_unit_of(model)
    if unit is None:
        return forward(hidden)
    with replaced(linear, "forward", forward):
        type(unit)._call_impl(unit, hidden)
    # Not the unit's own result, which its `output_dtype` may have rounded.
    return tuple(results)


def fsdp2_unit_of(model: Any) -> nn.Module | None:
    """The FSDP2 unit that is the head, or None if the head belongs to a larger one."""
    return next(filter(is_fsdp2_unit, (model.get_output_embeddings(), linear_of(model))), None)


def average_gradient(whole: Tensor | None, sharded: Any) -> None:
    """Mends `whole = sharded.full_tensor()`, whose backward pass drops the other ranks' shares."""
    if whole is None or not whole.requires_grad or not is_dtensor(sharded):
        return

    def average(gradient: Tensor) -> Tensor:
        gradient = gradient.contiguous() / int(sharded.device_mesh.size())
        for group in sharded.device_mesh.get_all_groups():
            torch.distributed.all_reduce(gradient, group=group)
        return gradient

    whole.register_hook(average)


def gathered(weight: Any) -> Tensor:
    """The whole of a weight that may be a DTensor."""
    whole: Tensor = weight.full_tensor() if is_dtensor(weight) else weight
    average_gradient(whole, weight)
    return whole
