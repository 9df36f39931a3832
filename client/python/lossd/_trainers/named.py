"""A named head that stands in for a model's `Linear`, and what becomes of the layer's parameters.

The layer stays in the model, with a `Binding` as an attribute, so that a deep copy is bound too. A
layer without its parameters has a scalar buffer as its `weight`. Trainers read the head's device
and type from it, optimisers and checkpoints leave it out, and nothing can multiply by it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lossd._trainers.logits import Operands, Transform
from lossd.client import Head
from lossd.errors import InvalidArgumentError
from lossd.torch._compiler import uncompiled

# What becomes of the layer's own parameters. Offloaded ones wait in host memory, from where
# checkpoints take them, and return when the layer is called.
Own = Literal["keep", "offload", "free"]

DEFERRED = "_lossd_deferred"  # an attribute of a layer while calling it computes no logits
_BINDING = "_lossd_binding"
_SPARE = "_lossd_placeholder"


@dataclasses.dataclass(eq=False)
class Binding:
    head: Head
    field: str  # the argument that gave the handle, for errors
    # What the model's own `forward` multiplies its hidden states by before the head.
    hidden_scale: float
    of_policy: bool  # the layer would be trained if it required a gradient
    offloaded: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    hooks: list[RemovableHandle] = dataclasses.field(default_factory=list)

    def require_frozen(self, own: Iterable[Any]) -> None:
        if self.of_policy and torch.is_grad_enabled() and any(p.requires_grad for p in own):
            raise trained_error(self.field, self.head)

    def operands(self, hidden: Tensor, transform: Transform, hidden_scale: float) -> Operands:
        """Those of `transform(head(hidden))`, where `hidden` already has `hidden_scale` in it."""
        if transform.sliced and transform.columns != self.head.shape[0]:
            raise InvalidArgumentError(
                f"{self.field}: got head {self.head.name!r} of {self.head.shape[0]} rows, want the "
                f"first {transform.columns}, to which the model cuts its logits"
            )
        return self.applied_once(hidden, transform.logit_scale, transform.softcap, hidden_scale)

    def applied_once(
        self, hidden: Tensor, scale: float, softcap: float | None, hidden_scale: float = 1.0
    ) -> Operands:
        """Leaves out the model's scale and softcap where the named head brings the same."""
        head = self.head
        if head.softcap:
            if not _same(head.softcap, softcap or 0):
                raise self._mismatch("softcap", head.softcap, softcap)
            softcap = None
        if head.logit_scale != 1:
            if not _same(head.logit_scale, scale):
                # MiniCPM3 scales its hidden states, and a server that loads its head the logits.
                if head.has_bias or not _same(head.logit_scale, scale * hidden_scale):
                    raise self._mismatch("logit scale", head.logit_scale, scale * hidden_scale)
                hidden = hidden / hidden_scale
            scale = 1.0
        return Operands(hidden, head, None, scale, softcap)

    def _mismatch(self, what: str, got: float, want: float | None) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self.field}: got head {self.head.name!r} with a {what} of {got:g}, want "
            + ("none, as in the model" if want is None else f"none or the model's, {want:g}")
        )


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # they are applied in float32


def trained_error(field: str, head: Head) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{field}: got head {head.name!r} for a head that requires a gradient, want a frozen one, "
        "as a named head is never trained; call `requires_grad_(False)` on the model's own, or "
        "leave the handle out"
    )


def binding_of(linear: nn.Module) -> Binding | None:
    return vars(linear).get(_BINDING)


def bound_linears(model: Any) -> list[Any]:
    """The model's heads that have a binding. PEFT's `modules_to_save` may give it several."""
    head = model.get_output_embeddings()
    return [] if head is None else [each for each in head.modules() if binding_of(each)]


def is_freed(linear: nn.Module) -> bool:
    return "weight" in linear._buffers and binding_of(linear) is not None


def bind(linear: Any, binding: Binding, own: Own, device: torch.device) -> None:
    """Replaces any earlier binding. `device` is where the model computes the head's input."""
    unbind(linear)
    if (earlier := binding_of(linear)) is not None:  # its parameters are gone
        binding.hooks = earlier.hooks
    vars(linear)[_BINDING] = binding
    if earlier is not None or own == "keep":
        return
    if own == "offload":
        binding.offloaded = {name: p.detach().cpu() for name, p in linear.named_parameters()}
    placeholder = torch.zeros((), dtype=linear.weight.dtype, device=device)
    del linear.weight
    linear.bias = None
    linear.register_buffer("weight", placeholder, persistent=False)
    linear.out_features, linear.in_features = binding.head.shape
    binding.hooks = [
        linear.register_forward_pre_hook(_before_call),
        linear.register_state_dict_post_hook(_save_offloaded),
        linear.register_load_state_dict_pre_hook(_load_offloaded),
    ]


def unbind(linear: Any) -> None:
    """Does nothing to a layer whose parameters are gone for good, as it has only the handle."""
    binding = binding_of(linear)
    restore(linear)
    if binding is None or is_freed(linear):
        return
    for hook in binding.hooks:
        hook.remove()
    if hasattr(linear, _SPARE):
        delattr(linear, _SPARE)
    del vars(linear)[_BINDING]


def restore(linear: Any) -> None:
    """Brings offloaded parameters back. The named head still computes the losses."""
    binding = binding_of(linear)
    if binding is None or not binding.offloaded:
        return
    placeholder = linear.weight
    with torch.inference_mode(False):
        values = {name: value.to(placeholder) for name, value in binding.offloaded.items()}
        del linear.weight
        for name, value in values.items():
            setattr(linear, name, nn.Parameter(value, requires_grad=False))
    # DDP broadcasts buffers, so a rank that has generated must keep as many as the others.
    linear.register_buffer(_SPARE, placeholder, persistent=False)
    binding.offloaded = {}


@uncompiled
def _before_call(linear: Any, inputs: object) -> None:
    if vars(linear).get(DEFERRED):
        return
    restore(linear)
    if is_freed(linear):
        binding = vars(linear)[_BINDING]
        raise InvalidArgumentError(
            f"{binding.field}: got a call that needs logits, as generation does, of a model that "
            f"has only head {binding.head.name!r} on a server; want a model loaded with its head"
        )


def _save_offloaded(linear: Any, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, value in vars(linear)[_BINDING].offloaded.items():
        state[prefix + name] = value


def _load_offloaded(linear: Any, state: dict[str, Any], prefix: str, *rest: object) -> None:
    for name, value in vars(linear)[_BINDING].offloaded.items():
        if prefix + name in state:
            value.copy_(state.pop(prefix + name).detach())
