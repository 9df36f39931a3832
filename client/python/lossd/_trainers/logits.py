"""Logits that are never computed.

A model's own forward pass runs with a `DeferredLogits` in the place of its head's result. That
records what the model does to its logits, and becomes one fused loss when it reaches
`cross_entropy`. Whatever it cannot record exactly, it refuses.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lossd.errors import InvalidArgumentError
from lossd.torch._derivatives import has_tangent
from lossd.torch._step import Weight


class Operands(NamedTuple):
    """What a model's logits are made of, as `logprobs` and `divergence` take it."""

    hidden: Tensor
    weight: Weight
    bias: Tensor | None
    logit_scale: float
    softcap: float | None


@dataclasses.dataclass(frozen=True)
class Transform:
    """Takes a head's result `z` to `scale * z[:columns]`, or to `softcap * tanh` of that."""

    columns: int
    scale: float = 1.0
    softcap: float | None = None
    # Whether the model cut columns off. If not, `columns` is not applied to the weight, so rows
    # that `resize_token_embeddings` adds later count too.
    sliced: bool = False

    def truncated(self, columns: int) -> Transform:
        if columns == self.columns:
            return self
        return dataclasses.replace(self, columns=columns, sliced=True)

    def scaled(self, factor: float) -> Transform:
        if self.softcap is None:
            return dataclasses.replace(self, scale=self.scale * factor)
        return dataclasses.replace(self, softcap=self.softcap * factor)

    @property
    def logit_scale(self) -> float:
        """The factor before the softcap, as `logprobs` takes it."""
        scale = self.scale * (self.softcap or 1.0)
        # A plain softcap divides and then multiplies, and 1 / 49 * 49 is not exactly 1.
        return 1.0 if math.isclose(scale, 1.0, rel_tol=1e-12) else scale

    def of(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
        if self.sliced:
            weight, bias = weight[: self.columns], None if bias is None else bias[: self.columns]
        return Operands(hidden, weight, bias, self.logit_scale, self.softcap)


def _dimensions_taken(index: object) -> int:
    if isinstance(index, Tensor) and index.dtype == torch.bool:
        return index.ndim
    return 0 if index is None or index is Ellipsis else 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeferredLogits:
    """Stands for `transform(head(hidden))`. A change to its rows is made to `hidden` instead."""

    hidden: Tensor
    transform: Transform
    model: Any
    autocast: Callable[[], contextlib.AbstractContextManager[Any]]  # as when the head was called
    cross_entropy: Callable[..., Tensor]  # has the parameters of torch.nn.functional.cross_entropy
    # Views of the head's parameters, never read here. With `find_unused_parameters`, DDP searches a
    # model's output for the parameters that will get a gradient, and has to find these.
    parameters: tuple[Tensor, ...]

    def refuse(self, operation: str) -> NoReturn:
        raise InvalidArgumentError(
            f"the head of {type(self.model).__name__}: got {operation} on the logits, want no more "
            "than a scale, a softcap and cross-entropy; train this model without lossd, or pass "
            "its hidden states to a class of lossd.torch"
        )

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # In-place functions keep their last underscore, and so are refused.
        name = function.__name__.removeprefix("__").removesuffix("__")
        if args and isinstance(args[0], cls):
            if function is torch.nn.functional.cross_entropy:
                return args[0].cross_entropy(*args, **kwargs)
            if name in ("mul", "div", "tanh") and not kwargs:
                return getattr(args[0], name)(*args[1:])
        if name == "mul" and len(args) == 2 and isinstance(args[1], cls):
            return args[1].mul(args[0])
        everything = torch.utils._pytree.tree_leaves((args, kwargs))
        next(value for value in everything if isinstance(value, cls)).refuse(name)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.refuse(name)

    # Values

    def _number(self, value: object) -> float:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value if value.requires_grad or has_tangent(value) else value.item()
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            self.refuse("a factor that is not a positive constant")
        return value

    def mul(self, factor: object) -> DeferredLogits:
        return dataclasses.replace(self, transform=self.transform.scaled(self._number(factor)))

    def div(self, divisor: object) -> DeferredLogits:
        return self.mul(1 / self._number(divisor))

    def tanh(self) -> DeferredLogits:
        if self.transform.softcap is not None:
            self.refuse("a second softcap")
        return dataclasses.replace(self, transform=dataclasses.replace(self.transform, softcap=1.0))

    def _unchanged(self, *args: object, **kwargs: object) -> DeferredLogits:
        """The loss is computed in float32, on the head's device, whatever is asked for."""
        return self

    def _other_arithmetic(self, *args: object) -> NoReturn:
        self.refuse("arithmetic other than scaling")

    __mul__ = __rmul__ = mul
    __truediv__ = div
    __add__ = __radd__ = __sub__ = __rsub__ = __rtruediv__ = __pow__ = _other_arithmetic
    __neg__ = __matmul__ = __setitem__ = __lt__ = __le__ = __gt__ = __ge__ = _other_arithmetic

    # Rows

    def __getitem__(self, index: Any) -> DeferredLogits:
        parts = list(index) if isinstance(index, tuple) else [index]
        transform = self.transform
        if sum(map(_dimensions_taken, parts)) == self.ndim or any(p is ... for p in parts[:-1]):
            last = parts[-1]
            if not isinstance(last, slice) or last.start or last.step not in (None, 1):
                self.refuse("a choice of columns")
            transform = transform.truncated(len(range(transform.columns)[last]))
            parts[-1] = slice(None)
        return dataclasses.replace(self, hidden=self.hidden[tuple(parts)], transform=transform)

    def reshape(self, *shape: Any) -> DeferredLogits:
        *rows, columns = torch.empty(self.shape, device="meta").view(*shape).shape
        if columns != self.transform.columns:
            self.refuse(f"a reshape to rows of {columns}")
        return dataclasses.replace(self, hidden=self.hidden.reshape(*rows, self.hidden.shape[-1]))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> DeferredLogits:
        return self.reshape(
            torch.empty(self.shape, device="meta").flatten(start_dim, end_dim).shape
        )

    view = reshape

    # Description

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.transform.columns))

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    # Last, as it hides the built-in `float` from the rest of the class.
    to = type_as = contiguous = clone = float = _unchanged
