"""What the loss classes share."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lossd import _core
from lossd.errors import LossdWarning
from lossd.torch import _derivatives, _dispatch, _sequence_group, _step, _vocab_group
from lossd.torch._compiler import uncompiled
from lossd.torch._step import InputNames

POLICY = InputNames("_input", "lin_weight", "bias")
REFERENCE = InputNames("ref_input", "ref_weight", "ref_bias")


Result = TypeVar("Result", covariant=True)


class Returning(Protocol[Result]):
    """A loss module, by the type of its result."""

    @property
    def forward(self) -> Callable[..., Result]: ...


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
    # These defaults serve a module from an older pickle.
    vocab_group: ProcessGroup | None = None
    sequence_group: ProcessGroup | None = None

    def __init__(
        self,
        vocab_group: ProcessGroup | None = None,
        sequence_group: ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.vocab_group, self.sequence_group = vocab_group, sequence_group
        self._option_names = tuple(options)
        self._warned: set[str] = set()
        for name, value in options.items():
            setattr(self, name, value)
        _core.check({self._kind: self._options()})

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def _run(self, **inputs: Any) -> dict[str, Tensor]:
        if torch.compiler.is_dynamo_compiling():
            loss = {self._kind: self._options()}
            learned = any(getattr(inputs[n], "requires_grad", False) for n in self._tensor_options)
            groups = self.vocab_group, self.sequence_group
            if not learned and _dispatch.stays_in_graph(loss, inputs, self._models, *groups):
                return _dispatch.run_in_graph(loss, inputs, self._models, self._differentiable)
        return self._run_eagerly(inputs)

    @uncompiled
    def _run_eagerly(self, inputs: dict[str, object]) -> dict[str, Tensor]:
        # A rank that fails tells the ranks of its head first, and each of them those of its rows.
        with (
            _sequence_group.exchange(self.sequence_group, inputs[self._models[0].hidden]),
            _vocab_group.failing_together(self.vocab_group),
        ):
            _derivatives.refuse_trainable_options({n: inputs[n] for n in self._tensor_options})
            loss = {self._kind: self._options()}
            outputs, messages = _step.run(
                loss, inputs, self._models, self._differentiable, self.vocab_group
            )
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                # Past `uncompiled`, _run, forward() and torch.nn.Module, to the caller.
                warnings.warn(f"{type(self).__name__}: {message}", LossdWarning, stacklevel=7)
        return outputs

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())
