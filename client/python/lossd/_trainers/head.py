"""Finds the `Linear` that makes a Hugging Face model's logits, and reaches its whole weight."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lossd._trainers import adapters, named, zero3
from lossd._trainers.logits import Operands, Transform
from lossd._trainers.patching import replaced
from lossd.errors import InvalidArgumentError
from lossd.torch._vocab_group import is_dtensor as is_dtensor


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing `module`: if nobody has, its class has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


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


def _uncompiled(module: Any) -> Any:
    """Accelerate's regional compilation wraps the head in a `torch.compile` of its own."""
    while _is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        module = module._orig_mod
    return module


@contextlib.contextmanager
def eager(model: Any) -> Iterator[None]:
    """Bypasses a head's own compiled graph, which would not notice a replaced `forward`."""
    with contextlib.ExitStack() as stack:
        for module in model.get_output_embeddings().modules():
            if _uncompiled(module) is not module:
                stack.enter_context(replaced(module, "forward", module._orig_mod))
            elif module._compiled_call_impl is not None:  # set by `module.compile()`
                stack.enter_context(replaced(module, "_compiled_call_impl", None))
        yield


def linear_of(model: Any, names: list[str] | None = None) -> nn.Linear:
    """The head in use now, or with these adapters. PEFT's `modules_to_save` gives each one.

    Its weight is all of it: for one that may have LoRA or trainable tokens, see `parts_of`.
    """
    head = _uncompiled(model.get_output_embeddings())
    if _is_instance(head, "peft.utils.other", "ModulesToSaveWrapper"):
        if names is None:
            names = [] if head.disable_adapters else head.active_adapters
        saved = bool(names) and all(name in head.modules_to_save for name in names)
        head = _uncompiled(head.modules_to_save[names[0]] if saved else head.original_module)
        if saved and named.is_freed(head):
            raise InvalidArgumentError(
                f"the head of {type(model).__name__}: got a named head in `modules_to_save`, which "
                "would never be trained, want the model's own; leave out `head=`"
            )
    problem = _problem(head)
    if problem:
        raise InvalidArgumentError(f"the head of {type(model).__name__}: {problem}")
    assert isinstance(head, nn.Linear)
    return head


class Parts(NamedTuple):
    outer: nn.Module  # whose `forward` gives the logits
    linear: nn.Linear
    layer: Any = None  # PEFT's, which adds LoRA or trainable tokens to `linear`


def parts_of(model: Any) -> Parts:
    """The head in use now."""
    outer = _uncompiled(model.get_output_embeddings())
    layer = adapters.layer_of(outer)
    if layer is None:
        return Parts(linear := linear_of(model), linear)
    problem = _problem(layer.base_layer) or adapters.problem(layer)
    if not problem and named.binding_of(layer.base_layer) is not None:
        problem = "got an adapter on a named head, want the model's own; leave out `head=`"
    if problem:
        raise InvalidArgumentError(f"the head of {type(model).__name__}: {problem}")
    return Parts(outer, layer.base_layer, layer)


def handed_over(model: Any) -> Parts:
    """The head of a model whose trainer reads only `.weight` and `.bias`.

    It may have trainable tokens, unless it is sharded.
    """
    parts = parts_of(model)
    if parts.layer is not None and (not adapters.wraps_tokens(parts.outer) or is_sharded(model)):
        linear_of(model)  # refuses it
    return parts


@contextlib.contextmanager
def showing_base(model: Any) -> Iterator[None]:
    """Has a head with trainable tokens hand over its base's weight and bias, for lossd to adapt.

    PEFT would give a merged copy of the weight, which needs the whole gradient, and no bias.
    """
    outer, linear, tokens = handed_over(model)
    with contextlib.ExitStack() as stack:
        for name in ("weight", "bias") if tokens is not None else ():
            stack.enter_context(replaced(outer, name, getattr(linear, name)))
        yield


def reference_linear_of(model: Any) -> nn.Linear:
    """The head with which a PEFT model is its own reference: no adapter's, or that of TRL's."""
    return linear_of(model, ["ref"])


def stored(linear: Any, name: str) -> Any:
    """The head's weight or bias, or under a parametrisation the tensor that it is computed from.

    Each read of a parametrised tensor computes it anew, and may change state: spectral
    normalisation takes a power iteration. So only the loss itself may read it, and only once.
    """
    if not parametrize.is_parametrized(linear, name):
        return getattr(linear, name)
    originals = linear.parametrizations[name]
    return originals.original if originals.is_tensor else originals.original0


def shape_of(model: Any) -> tuple[int, int]:
    """V and H. A `Linear`'s own attributes go stale when it is given another weight."""
    linear = parts_of(model).linear
    # FSDP keeps a weight flat between its passes.
    shape = () if parametrize.is_parametrized(linear, "weight") else linear.weight.shape
    return (shape[0], shape[1]) if len(shape) == 2 else (linear.out_features, linear.in_features)


def _problem(head: Any) -> str | None:
    if head is None:
        return "got none, want a language model with one, such as AutoModelForCausalLM gives"
    kind = f"{type(head).__module__}.{type(head).__name__}"
    if adapters.layer_of(head) is not None:
        return (
            f"got an adapter ({kind}), want a plain Linear, as only its weight is handed over "
            f"here; train with lossd.hf.patch and Transformers' Trainer, or {adapters.MERGE_ADVICE}"
        )
    if kind.startswith("peft."):
        return (
            f"got an adapter ({kind}), want a plain Linear, or one with LoRA or trainable tokens; "
            f"{adapters.MERGE_ADVICE}"
        )
    unquantised = "leave the head out of quantisation, as with `modules_to_not_convert`"
    if type(head).forward is not nn.Linear.forward:
        return f"got {kind}, want a plain torch.nn.Linear; {unquantised}, and do not wrap it"
    weight = stored(head, "weight")
    if weight.numel() == 0 and not (zero3.manages(weight) or hasattr(weight, "_fsdp_flattened")):
        return "got an empty weight, want the whole one, or one that FSDP or ZeRO-3 manages"
    if parametrize.is_parametrized(head, "weight"):
        return None  # the loss checks the weight once it has been computed
    is_plain = type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_dtensor(weight)
    if not is_plain or not weight.is_floating_point() or weight.element_size() < 2:
        return (
            f"got a quantised weight ({type(weight).__name__} of {weight.dtype}), "
            f"want float32, bfloat16 or float16; {unquantised}"
        )
    return None


@contextlib.contextmanager
def loaded(linear: Any, *inputs: Tensor) -> Iterator[None]:
    """Runs Accelerate's hook, if the head has one, as its `forward` would.

    An offloaded head's parameters are on the meta device except between the hook's two calls.
    """
    hook = getattr(linear, "_hf_hook", None)
    if hook is None:
        yield
        return
    hook.pre_forward(linear, *inputs)
    try:
        yield
    finally:
        hook.post_forward(linear, None)


def with_weights(
    model: Any,
    hidden: Tensor,
    transform: Transform,
    compute: Callable[[Operands], tuple[Tensor, ...]],
) -> tuple[Tensor, ...]:
    """Calls `compute` with the operands of `transform(head(hidden))`, and returns its result.

    A head that is an FSDP2 unit is called for this, with `compute` as its forward pass. FSDP2 then
    gathers the weight for both passes and averages its gradient, as for any layer.
    """
    outer, linear, layer = parts_of(model)
    results: list[Tensor] = []

    def forward(hidden: Tensor) -> tuple[Tensor, ...]:
        if (binding := named.binding_of(linear)) is not None:
            binding.require_frozen(linear.parameters())
            results.extend(compute(binding.operands(hidden, transform, binding.hidden_scale)))
        else:
            with loaded(linear, hidden):
                weight, bias = linear.weight, linear.bias
                hidden = hidden.to(weight.device)
                if layer is None:
                    operands = transform.of(hidden, weight, bias)
                else:
                    operands = adapters.operands(layer, hidden, weight, bias, transform)
                results.extend(compute(operands))
        return tuple(results)

    unit = fsdp2_unit_of(model)
    if unit is None:
        return forward(hidden)
    with eager(model), replaced(linear if unit is linear else outer, "forward", forward):
        type(unit)._call_impl(unit, hidden)
    # The unit's return value is not used, because FSDP2 may have cast it to its `output_dtype`.
    return tuple(results)


def fsdp2_unit_of(model: Any) -> nn.Module | None:
    """The FSDP2 unit that is the head, or None if the head belongs to a larger one."""
    candidates = _uncompiled(model.get_output_embeddings()), parts_of(model).linear
    return next(filter(is_fsdp2_unit, candidates), None)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 manages any part of the model."""
    return any(map(is_fsdp2_unit, model.modules())) or any(
        is_dtensor(each) or hasattr(each, "_fsdp_flattened") or zero3.manages(each)
        for each in model.parameters()
    )


def is_offloaded(linear: nn.Module) -> bool:
    """Whether Accelerate loads the head for each call."""
    return bool(getattr(getattr(linear, "_hf_hook", None), "offload", False))


def average_gradient(whole: Tensor | None, sharded: Any) -> None:
    """Averages the gradient of `whole = sharded.full_tensor()` over the ranks.

    That call assumes that every rank has the same gradient, and keeps only this rank's. Under data
    parallelism they differ.
    """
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
