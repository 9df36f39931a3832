"""What the loss classes share."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from lossd import _core
from lossd.errors import LossdWarning
from lossd.torch import _derivatives, _step
from lossd.torch._compiler import uncompiled
from lossd.torch._step import InputNames

POLICY = InputNames("_input", "lin_weight", "bias")
REFERENCE = InputNames("ref_input", "ref_weight", "ref_bias")


def as_tensor(value: Tensor | float | None) -> Tensor | None:
    """For inputs that may be given as a plain number."""
    if value is None or isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64, device="cpu")


class LossModule(torch.nn.Module):
    """Keeps its options as attributes, which are read on every call."""

    _kind: ClassVar[str]  # the field of `Loss` in losses.proto
    _models: ClassVar[tuple[InputNames, ...]] = (POLICY, REFERENCE)
    _differentiable: ClassVar[tuple[str, ...]] = ("loss",)  # the outputs that have a gradient
    _tensor_options: ClassVar[tuple[str, ...]] = ()  # options that the core takes as inputs

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        self._warned: set[str] = set()
        for name, value in options.items():
            setattr(self, name, value)
        _core.check({self._kind: self._options()})

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    @uncompiled
    def _run(self, **inputs: object) -> dict[str, Tensor]:
        _derivatives.refuse_trainable_options({name: inputs[name] for name in self._tensor_options})
        outputs, messages = _step.run(
            {self._kind: self._options()}, inputs, self._models, self._differentiable
        )
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                # Past forward() and two frames of torch.nn.Module, to the caller.
                warnings.warn(f"{type(self).__name__}: {message}", LossdWarning, stacklevel=5)
        return outputs

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())
