"""One call of the core, joined to autograd."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lossd import _core, client
from lossd.errors import InvalidArgumentError
from lossd.head import Head
from lossd.torch import _sums, _tensors, sampling, tracing
from lossd.torch._compiler import uncompiled


class Model(NamedTuple):
    """The names of a model's inputs. A loss on given matrices has only the first."""

    hidden: str
    weight: str = ""
    bias: str = ""


@dataclasses.dataclass
class _Call:
    loss: dict[str, Any]
    trained: Model
    device: torch.device
    casts: dict[str, torch.dtype]  # the types to multiply in
    differentiable: Sequence[str]
    trace: tracing.Trace | None
    interrupts: _core.Interrupts
    heads: dict[str, Head]
    weight: Tensor | None = None  # the trained head, if it is a parameter
    in_block: bool = False  # the step began inside that weight's `accumulate`
    gradients: dict[str, int] = dataclasses.field(default_factory=dict)
    outputs: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def dense(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: _tensors.dense(value, self.casts.get(name)) for name, value in inputs.items()}

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[list[Tensor], _core.Step | None]:
        dense = self.dense(inputs)
        borrowed = _tensors.borrow(dense)
        owner = None
        for name, head in self.heads.items():
            borrowed[name] = head._handle, _tensors.DTYPE_NUMBERS[self.casts.get(name, head.dtype)]
            if owner is not None and head.client is not owner:
                raise InvalidArgumentError(f"{name}: got a head of another client, want one client")
            owner = head.client
        where = _tensors.where(self.device)
        outputs, report, self.warnings, step = client.executor(where[0], owner).forward(
            self.loss,
            self.trace.overrides if self.trace else {},
            sampling.next_request() if self.gradients else {},
            borrowed,
            self.gradients,
            where,
            self.interrupts,
        )
        sampling.warn_if_exact(report["sampling"])
        if self.trace:
            self.trace.forward.append(tracing.Report(**report))
        self.outputs = list(outputs)
        return [_tensors.adopt(output, self.device) for output in outputs.values()], step

    def backward(
        self, step: _core.Step, inputs: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        dense = self.dense(inputs)
        flowing = {name: _tensors.dense(value) for name, value in upstream.items()}
        interrupts = client.interrupts()
        if (
            interrupts != self.interrupts == _core.Interrupts.HANDLERS
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            interrupts = _core.Interrupts.SIGINT
        where = _tensors.where(self.device)
        arguments = _tensors.borrow(dense), _tensors.borrow(flowing), where, interrupts

        total = _sums.find(self.weight)
        if total is not None and not total.reaches_grad():
            total = None
        adding = total is not None and self.in_block and total.blocks > 0
        if total is not None and (adding or total.core.terms()):
            collect = None if adding else _tensors.DTYPE_NUMBERS[total.weight.dtype]
            exported, report = total.core.backward(step, self.trained.weight, collect, *arguments)
            total.tidy()
        else:
            exported, report = step.backward(*arguments)
        sampling.note_backward(report["sampling"])
        if self.trace:
            self.trace.backward.append(tracing.Report(**report))
        gradients = {name: _tensors.adopt(value, self.device) for name, value in exported.items()}
        if adding and total is not None and total.weight.grad is None:
            # Without a `.grad` to watch, `zero_grad` would go unnoticed.
            gradients[self.trained.weight] = torch.zeros_like(total.weight)
        return gradients


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, names: list[str], *values: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(names, values, strict=True))
        outputs, step = call.forward(inputs)
        assert step is not None
        needed = {name: inputs[name] for name in step.needs()}
        # Constants are rarely read again, so a change to one must not fail every backward pass.
        ctx.saved_names = [n for n in needed if n in call.trained and not needed[n].is_inference()]
        ctx.save_for_backward(*(needed.pop(name) for name in ctx.saved_names))
        ctx.constants = {name: (value, _tensors.version(value)) for name, value in needed.items()}
        ctx.call, ctx.names, ctx.step = call, names, step
        ctx.set_materialize_grads(False)
        named = zip(call.outputs, outputs, strict=True)
        ctx.mark_non_differentiable(
            *(out for name, out in named if name not in call.differentiable)
        )
        return tuple(outputs)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *flowing: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InvalidArgumentError("create_graph: got True, but lossd has no second derivative")
        call: _Call = ctx.call
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        saved |= {
            n: value for n, (value, was) in ctx.constants.items() if _tensors.version(value) == was
        }
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.constants = {}
        inputs = {name: value for name, value in saved.items() if _tensors.has_memory(value)}
        upstream = {
            name: _tensors.materialise(f"the gradient of {name}", value)
            for name, value in zip(call.outputs, flowing, strict=True)
            if value is not None and name in call.differentiable
        }
        # Autograd casts a float32 gradient to its input's type.
        gradients = call.backward(ctx.step, inputs, upstream)
        return None, None, *(gradients.get(name) for name in ctx.names)


def _casts(models: Sequence[Model], inputs: Mapping[str, Tensor | Head]) -> dict[str, torch.dtype]:
    """A product runs in the autocast type if autocast is on, else in the hidden states' type."""
    casts = {}
    for model in models:
        if model.hidden not in inputs or model.weight not in inputs:
            continue
        hidden, weight = inputs[model.hidden], inputs[model.weight]
        assert isinstance(hidden, Tensor)
        if hidden.dtype in _tensors.COMPUTE_DTYPES and weight.dtype in _tensors.COMPUTE_DTYPES:
            kind = hidden.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            casts[model.hidden] = casts[model.weight] = dtype or hidden.dtype
    return casts


@uncompiled
def run(
    loss: dict[str, Any],
    given: Mapping[str, object],
    models: Sequence[Model],
    differentiable: Sequence[str] = ("loss",),
) -> tuple[dict[str, Tensor], list[str]]:
    """Returns a loss's outputs by name, and its warnings.

    Args:
        loss: the `Loss` message of losses.proto.
        given: its inputs. None stands for an absent one.
        models: the model that is trained, then perhaps a reference or a teacher.
        differentiable: the outputs that have a gradient.
    """
    trained = models[0]
    heads = {m.weight: head for m in models if isinstance(head := given.get(m.weight), Head)}
    inputs = {
        name: _tensors.check(name, value)
        for name, value in given.items()
        if (value is not None or name == trained.hidden) and name not in heads
    }
    casts = _casts(models, {**inputs, **heads})
    device = inputs[trained.hidden].device
    call = _Call(
        loss,
        trained,
        device,
        casts,
        differentiable,
        tracing.current.get(),
        client.interrupts(),
        heads,
    )
    if torch.is_grad_enabled() and differentiable:
        for name in trained:
            if name in inputs and inputs[name].requires_grad:
                own = inputs[name].dtype
                dtype = own if casts.get(name, own) == own else torch.float32
                call.gradients[name] = _tensors.DTYPE_NUMBERS[dtype]
    if trained.weight in call.gradients and inputs[trained.weight].is_leaf:
        call.weight = inputs[trained.weight]
        if (total := _sums.find(call.weight)) is not None:
            call.gradients[trained.weight] = _tensors.DTYPE_NUMBERS[torch.float32]
            call.in_block = total.blocks > 0
            total.steps += 1

    if call.gradients:
        values = (
            value.detach() if value.requires_grad and name not in call.gradients else value
            for name, value in inputs.items()
        )
        outputs = _Function.apply(call, list(inputs), *values)
    else:
        outputs, _ = call.forward(inputs)
    return dict(zip(call.outputs, outputs, strict=True)), call.warnings
