"""Refuses the derivatives that lossd cannot give, which would otherwise be dropped silently.

lossd has one: the first, in reverse mode, of the trained model's inputs. The core reads tensors by
address, so none of PyTorch's other mechanisms can see through a call.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lossd.errors import InvalidArgumentError

_ADVICE = "use backward() or torch.autograd.grad"


def has_tangent(tensor: Tensor) -> bool:
    """Whether forward-mode AD follows the tensor, which it does even under `no_grad`."""
    return forward_ad.unpack_dual(tensor).tangent is not None


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise InvalidArgumentError(
            "torch.func: got a call inside grad, vjp, jvp, vmap or another transform, want one "
            f"outside; {_ADVICE}, for one gradient at a time"
        )
    # A tracer would record the call's results as constants.
    if torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        raise InvalidArgumentError(
            "tracing: got a call under torch.jit.trace or make_fx, which cannot record it, want "
            "one outside; use torch.compile"
        )


def refuse_tangents(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if has_tangent(tensor):
            raise InvalidArgumentError(
                f"{name}: got a dual tensor of forward-mode AD, want a plain one; {_ADVICE}"
            )


def refuse_trainable_options(options: Mapping[str, object]) -> None:
    """Options reach the core as plain numbers, so a learned temperature would never be trained."""
    for name, value in options.items():
        if isinstance(value, Tensor) and (
            (value.requires_grad and torch.is_grad_enabled()) or has_tangent(value)
        ):
            raise InvalidArgumentError(
                f"{name}: got a tensor that requires a derivative, want a constant, as lossd has "
                "no derivative for an option; pass its .detach()"
            )
