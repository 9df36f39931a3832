"""Checks that a named head is a model's own, before it takes that one's place."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lossd import _tensors, client
from lossd._trainers import head, named, zero3
from lossd._trainers.deferral import DryRun, HeadSpec
from lossd.client import Head
from lossd.errors import InvalidArgumentError


@dataclasses.dataclass
class Match:
    """A handle that has passed the checks for a layer, which is still unchanged."""

    linear: Any
    binding: named.Binding
    own: named.Own
    device: torch.device

    def require_frozen(self) -> None:
        """For a head of the model in training. Each loss with a gradient checks it again."""
        self.binding.of_policy = True
        # A head that was never loaded is about to go.
        if self.own != "free" and any(each.requires_grad for each in self.linear.parameters()):
            raise named.trained_error(self.binding.field, self.binding.head)

    def bind(self) -> Callable[[], None]:
        """Returns what undoes it."""
        named.bind(self.linear, self.binding, self.own, self.device)
        return functools.partial(named.unbind, self.linear)


def match(
    field: str,
    handle: object,
    model: Any,
    own: named.Own,
    undo: contextlib.ExitStack,
    linear: Any = None,
    spec: HeadSpec | None = None,
) -> Match:
    """Refuses a handle whose weight, bias, scale or softcap is not the model's.

    Args:
        field: the argument that gave `handle`.
        own: what the caller can allow for the model's own head. It is kept if it is tied, or if
            another library manages it, and freed if it was never loaded.
        undo: gets what removes the layer that a model without a head is given.
        linear: the layer, if not the one in use now.
        spec: what the model does around its head, if a dry run of its class cannot show that.
    """
    if not isinstance(handle, Head):
        want = "a lossd.Head, as `client.head(name)` gives"
        raise InvalidArgumentError(f"{field}: got {type(handle).__name__}, want {want}")
    _add_missing_layer(field, model, handle, undo)
    linear = linear or head.linear_of(model)
    if zero3.manages(head.stored(linear, "weight")):
        raise InvalidArgumentError(
            f"{field}: got head {handle.name!r} for a model that ZeRO-3 has partitioned, want "
            f"none, as the two cannot be compared; leave out `{field}=`"
        )
    spec = spec or _spec_of(model)
    is_cut = spec is not None and spec.transform.sliced
    problem = _difference(linear, handle, handle.shape[0] if is_cut else None)
    if problem and not _was_left_random(model, linear):
        raise InvalidArgumentError(
            f"{field}: got head {handle.name!r}, want the head of {type(model).__name__}: {problem}"
        )
    if _must_stay(model, linear):
        own = "keep"
    elif problem or linear.weight.is_meta:
        own = "free"

    binding = named.Binding(handle, field, spec.hidden_scale if spec else 1.0, of_policy=False)
    if spec is not None:  # otherwise the first loss checks the scale and the softcap
        binding.operands(torch.empty(0), spec.transform, spec.hidden_scale)
    loaded = [each for each in (linear.weight, *model.parameters()) if not each.is_meta]
    return Match(linear, binding, own, loaded[0].device if loaded else torch.device("cpu"))


def _spec_of(model: Any) -> HeadSpec | None:
    # A trainer of TRL never runs the code around the head, so what that refuses is no obstacle.
    with contextlib.suppress(InvalidArgumentError):
        dry_run = DryRun(model)
        return dry_run.spec_of(dry_run.run(type(model).forward))
    return None


def _add_missing_layer(field: str, model: Any, handle: Head, undo: contextlib.ExitStack) -> None:
    """Gives a model without a head a `Linear` for the handle to be bound to."""
    before = None
    with contextlib.suppress(AttributeError):
        before = model.get_output_embeddings()
    if before is not None and not isinstance(before, nn.Identity):
        return
    config, like = model.config.get_text_config(), model.get_input_embeddings().weight
    if handle.shape[0] != config.vocab_size:
        raise InvalidArgumentError(
            f"{field}: got head {handle.name!r} of {handle.shape[0]} rows, want the "
            f"{config.vocab_size} of the vocabulary of {type(model).__name__}"
        )
    rows, width = handle.shape
    layer = nn.Linear(width, rows, handle.has_bias, device="meta", dtype=like.dtype)
    # Transformers' default setter does nothing where there is no head.
    with contextlib.suppress(AttributeError):
        model.set_output_embeddings(layer)
    if layer not in model.modules():
        model.lm_head = layer
    name = next(name for name, module in model.named_modules() if module is layer)
    parent, _, attribute = name.rpartition(".")
    undo.callback(setattr, model.get_submodule(parent), attribute, before)


def _difference(linear: Any, handle: Head, rows: int | None) -> str | None:
    """How the layer's first `rows`, or all, differ from the handle's. Absent values do not."""
    if parametrize.is_parametrized(linear):
        return "that is computed by a parametrisation; leave the handle out"
    binding = named.binding_of(linear)
    with head.loaded(linear):
        if binding is not None and named.is_freed(linear):
            if not binding.offloaded:
                same = handle._id == binding.head._id
                return None if same else f"that is head {binding.head.name!r}, which differs"
            weight, bias = binding.offloaded["weight"], binding.offloaded.get("bias")
        else:
            weight, bias = linear.weight, linear.bias
        if hasattr(weight, "_fsdp_flattened"):
            return "FSDP has flattened that; call `lossd.hf.patch(model, head)` before wrapping it"
        if rows is not None:
            weight, bias = weight[:rows], None if bias is None else bias[:rows]
        if tuple(weight.shape) != handle.shape:
            return f"that is {list(weight.shape)}, and the named one {list(handle.shape)}"
        if (bias is not None) != handle.has_bias:
            return f"only {'the named one' if handle.has_bias else 'that'} has a bias"
        if weight.is_meta or _holds(handle, weight, bias):
            return None
    if weight.dtype in (torch.float32, handle.dtype):
        return "their values differ"
    return (
        f"their values differ, perhaps only because that is {weight.dtype} and the named one "
        f"{handle.dtype}; put it in the model's type"
    )


@torch.no_grad()
def _holds(handle: Head, weight: Tensor, bias: Tensor | None) -> bool:
    """Compares hashes, so nothing travels. A model may be loaded in a wider type than its head."""
    tensors = {"weight": _tensors.contiguous(head.gathered(weight), handle.dtype)}
    context = _tensors.device_context(tensors["weight"].device)

    def holds() -> bool:
        return handle._handle.holds(_tensors.views(tensors), context, client.interrupts())

    if bias is None:
        return holds()
    bias = head.gathered(bias)
    # A handle does not say which type its bias has.
    for dtype in dict.fromkeys((handle.dtype, *_tensors.COMPUTE_DTYPES)):
        tensors["bias"] = _tensors.contiguous(bias, dtype)
        if holds():
            return True
    return False


def _was_left_random(model: Any, linear: Any) -> bool:
    """Whether `from_pretrained` made the head up, because the checkpoint has none."""
    # Transformers marks each parameter that it has loaded.
    weights = model.get_input_embeddings().weight, head.stored(linear, "weight")
    marks = [getattr(each, "_is_hf_initialized", False) for each in weights]
    if marks != [True, False] or _must_stay(model, linear) or named.is_freed(linear):
        return False
    name = next(name for name, module in model.named_modules() if module is linear)
    keys = _checkpoint_keys(model.name_or_path)
    return bool(keys) and not any(key.endswith(f"{name.split('.')[-1]}.weight") for key in keys)


def _checkpoint_keys(source: str) -> list[str]:
    """The tensors of a safetensors checkpoint in a folder or in the cache. Empty for any other."""
    import safetensors
    from transformers.utils import hub

    with contextlib.suppress(OSError, ValueError):
        if index := hub.cached_file(source, "model.safetensors.index.json", local_files_only=True):
            return list(json.loads(Path(index).read_text())["weight_map"])
    with contextlib.suppress(OSError, ValueError):
        if path := hub.cached_file(source, "model.safetensors", local_files_only=True):
            with safetensors.safe_open(path, "pt") as file:
                return list(file.keys())
    return []


def _must_stay(model: Any, linear: Any) -> bool:
    """Whether another layer shares the head's weight, or FSDP, Accelerate or PEFT manages it."""
    if head.is_sharded(model) or head.is_offloaded(linear):
        return True
    if any(hasattr(each, "modules_to_save") for each in model.get_output_embeddings().modules()):
        return True
    weight = head.stored(linear, "weight")
    return any(
        each is weight or each.data_ptr() == weight.data_ptr() != 0
        for module in model.modules()
        if module is not linear
        for each in module.parameters(recurse=False)
    )
