"""One call of the core, joined to autograd."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lossd import _core, _gradient_sums, _tensors, client
from lossd.client import Head
from lossd.errors import Error, InvalidArgumentError
from lossd.torch import _derivatives, _sequence_group, _vocab_group, sampling, tracing
from lossd.torch._compiler import uncompiled


class Adapted(NamedTuple):
    """A weight [V, H] and r more columns [V, r], which are never put side by side in memory.

    It stands in for the weight in any loss, whose hidden states then have H + r columns. For LoRA,
    those are `cat([x, x @ A.T], -1)` and `adapter` is B. Either part may be frozen.
    """

    weight: Tensor | Head
    adapter: Tensor


Weight = Tensor | Head | Adapted


class InputNames(NamedTuple):
    """The names of a model's inputs. A loss on given matrices has only the first."""

    hidden: str
    weight: str = ""
    bias: str = ""

    @property
    def adapter(self) -> str:
        return self.weight and f"{self.weight}_adapter"

    @property
    def all(self) -> tuple[str, ...]:
        return (*self, self.adapter)


@dataclasses.dataclass
class Call:
    """What the forward and backward passes of one call share."""

    loss: dict[str, Any]  # the `Loss` message
    trained: InputNames
    device: torch.device
    casts: dict[str, torch.dtype]  # the types to multiply in
    differentiable: Sequence[str]  # the outputs that have a gradient
    trace: tracing.Trace | None
    interrupts: _core.Interrupts
    heads: dict[str, Head]  # the inputs that are named heads
    weights: Sequence[str]  # the inputs that are weights, named or not
    collectives: _vocab_group.Collectives | None = None  # if the weights are this rank's rows
    weight: Tensor | None = None  # the trained head, if it is a parameter
    in_block: bool = False  # the step began inside that weight's `accumulate`
    # The inputs that get a gradient, each with the number of its dtype.
    gradients: dict[str, int] = dataclasses.field(default_factory=dict)
    outputs: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def train(self, name: str, own: torch.dtype) -> None:
        """Asks for the gradient of an input of this type, in float32 if the input is cast."""
        dtype = own if self.casts.get(name, own) == own else torch.float32
        self.gradients[name] = _tensors.DTYPE_NUMBERS[dtype]

    def prepare(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Casts only hidden states. The core casts a weight itself, as much as it needs of it."""
        return {
            name: _tensors.contiguous(value, None if name in self.weights else self.casts.get(name))
            for name, value in inputs.items()
        }

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[list[Tensor], _core.Step | None]:
        prepared = self.prepare(inputs)
        views = _tensors.views(prepared)
        owner = None
        for name, head in self.heads.items():
            views[name] = head._handle, _tensors.DTYPE_NUMBERS[self.casts.get(name, head.dtype)]
            if owner is not None and head.client is not owner:
                raise InvalidArgumentError(f"{name}: got a head of another client, want one client")
            owner = head.client
        context = _tensors.device_context(self.device)
        executor = client.executor(context[0], owner)
        overrides = self.trace.overrides if self.trace else {}
        if not tracing.may_borrow.get() and not isinstance(executor, _core.Client):
            overrides = overrides | {"borrow": False}
        outputs, report, self.warnings, step = _sequence_group.around(executor).forward(
            self.loss,
            overrides,
            sampling.next_request() if self.gradients else {},
            views,
            self.gradients,
            context,
            self.interrupts,
            self.collectives,
        )
        for name, head in self.heads.items():
            # The core warns once for a client, and `_follow` once for each handle.
            replaced = f"{name}: head '{head.name}' has been replaced"
            self.warnings = [each for each in self.warnings if not each.startswith(replaced)]
            head._follow()
        sampling.warn_if_exact(report)
        client.warn_of_bad_step(report["bad_step"])
        if self.trace:
            self.trace.forward.append(tracing.Report(**report))
        self.outputs = list(outputs)
        return [_tensors.from_core(output, self.device) for output in outputs.values()], step

    def backward(
        self, step: _core.Step, inputs: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Inside `accumulate` the weight's gradient joins the sum on the server.

        The first backward pass outside it collects that sum.
        """
        if self.collectives is not None:
            sharded = functools.partial(step.backward, group=self.collectives)
            return self._run_backward(sharded, inputs, upstream)
        total = _gradient_sums.find(self.weight)
        if total is not None and total.reaches_grad():
            with total.turn(self.in_block) as adding:
                if adding or total.core.terms():
                    return self._backward_with_sum(total, adding, step, inputs, upstream)
        return self._run_backward(step.backward, inputs, upstream)

    def _backward_with_sum(
        self,
        total: _gradient_sums.GradientSum,
        adding: bool,
        step: _core.Step,
        inputs: Mapping[str, Tensor],
        upstream: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        name = self.trained.weight
        collect = None if adding else _tensors.DTYPE_NUMBERS[total.weight.dtype]
        summing = functools.partial(total.core.backward, step, name, collect)
        try:
            gradients = self._run_backward(summing, inputs, upstream)
        except Error as error:
            if not total.can_recover_from(error):
                raise
            gradients = self._run_backward(step.backward, inputs, upstream)
            gradients[name] = total.recompute_onto(gradients[name])
        else:
            if adding and total.repeats is not None:
                total.repeats.append(self._repeatable(step, inputs, upstream))
        if name not in gradients and total.weight.grad is None:
            # Without a `.grad` to watch, `zero_grad` would go unnoticed.
            gradients[name] = torch.zeros_like(total.weight)
        return gradients

    def _repeatable(
        self, step: _core.Step, inputs: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
    ) -> Callable[[], Tensor]:
        """Computes the weight's gradient again. Until then the step's rows wait in host memory."""
        weights = {name: value for name, value in inputs.items() if name in self.weights}
        rows = {name: value for name, value in inputs.items() if name not in weights}
        copies = [
            {name: x.detach().to("cpu", non_blocking=True, copy=True) for name, x in each.items()}
            for each in (rows, upstream)
        ]

        def repeat() -> Tensor:
            given, seeds = ({name: x.to(self.device) for name, x in c.items()} for c in copies)
            return self._run_backward(step.backward, weights | given, seeds)[self.trained.weight]

        return repeat

    def _run_backward(
        self,
        backward: Callable[..., tuple[dict[str, _core.OwnedTensor], _core.Message]],
        inputs: Mapping[str, Tensor],
        upstream: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        prepared = self.prepare(inputs)
        grad_outputs = {name: _tensors.contiguous(value) for name, value in upstream.items()}
        context = _tensors.device_context(self.device)
        results, report = backward(
            _tensors.views(prepared), _tensors.views(grad_outputs), context, client.interrupts()
        )
        sampling.note_backward(report)
        client.warn_of_bad_step(report["bad_step"])
        if self.trace:
            self.trace.backward.append(tracing.Report(**report))
        return {name: _tensors.from_core(value, self.device) for name, value in results.items()}


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, names: list[str], *values: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(names, values, strict=True))
        outputs, step = call.forward(inputs)
        assert step is not None
        needed = {name: inputs[name] for name in step.needs()}
        # Autograd raises if a saved tensor changes in place. Backward seldom reads a constant, such
        # as a teacher's weight, so those are kept apart with their versions. One that has changed
        # is withheld from the core, which raises only if it does need it.
        ctx.saved_names = [
            n for n in needed if n in call.trained.all and not needed[n].is_inference()
        ]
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
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        collectives = ctx.call.collectives
        with _vocab_group.failing_together(collectives and collectives.group):
            return _Function._gradients(ctx, grad_outputs)

    @staticmethod
    def _gradients(ctx: Any, grad_outputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InvalidArgumentError("create_graph: got True, but lossd has no second derivative")
        _derivatives.refuse_transforms()
        call: Call = ctx.call
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        saved |= {
            n: value for n, (value, was) in ctx.constants.items() if _tensors.version(value) == was
        }
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.constants = {}
        inputs = {name: value for name, value in saved.items() if _tensors.has_storage(value)}
        upstream = {
            name: _tensors.materialise(f"the gradient of {name}", value)
            for name, value in zip(call.outputs, grad_outputs, strict=True)
            if value is not None and name in call.differentiable
        }
        _derivatives.refuse_tangents({f"the gradient of {n}": g for n, g in upstream.items()})
        # Autograd casts a float32 gradient to its input's type.
        gradients = call.backward(ctx.step, inputs, upstream)
        return None, None, *(gradients.get(name) for name in ctx.names)


def calls_behind(loss: Tensor) -> Iterator[Call]:
    """The calls of lossd in the loss's autograd graph."""
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if getattr(node, "_forward_cls", None) is _Function:
            yield node.call
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]


def _casts(
    models: Sequence[InputNames], inputs: Mapping[str, Tensor | Head]
) -> dict[str, torch.dtype]:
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


def apart(given: Mapping[str, object], models: Sequence[InputNames]) -> Mapping[str, object]:
    """With each adapter as an input of its own."""
    for model in models:
        if isinstance(head := given.get(model.weight), Adapted):
            given = {**given, model.weight: head.weight, model.adapter: head.adapter}
    return given


@uncompiled
def run(
    loss: dict[str, Any],
    given: Mapping[str, object],
    models: Sequence[InputNames],
    differentiable: Sequence[str] = ("loss",),
    vocab_group: ProcessGroup | None = None,
) -> tuple[dict[str, Tensor], list[str]]:
    """Returns a loss's outputs by name, and its warnings.

    Args:
        loss: the `Loss` message of losses.proto.
        given: its inputs. None stands for an absent one.
        models: the model that is trained, then perhaps a reference or a teacher.
        differentiable: the outputs that have a gradient.
        vocab_group: if given, the weights and biases are this rank's rows.
    """
    given = apart(given, models)
    if vocab_group is None:
        return _run(loss, given, models, differentiable, None)
    with _vocab_group.failing_together(vocab_group):
        sharded = [name for model in models for name in model.all[1:]]
        local = _vocab_group.local_inputs(given, sharded, vocab_group)
        return _run(loss, local, models, differentiable, _vocab_group.Collectives(vocab_group))


def describe(
    loss: dict[str, Any],
    given: Mapping[str, object],
    models: Sequence[InputNames],
    differentiable: Sequence[str],
) -> tuple[Call, dict[str, Tensor]]:
    """Checks the arguments of `run`. Returns their call, so far without gradients, and tensors."""
    _derivatives.refuse_transforms()
    for options in loss.values():
        _derivatives.refuse_trainable_options(options)
    trained = models[0]
    heads = {m.weight: head for m in models if isinstance(head := given.get(m.weight), Head)}
    inputs = {
        name: _tensors.check(name, value)
        for name, value in given.items()
        if (value is not None or name == trained.hidden) and name not in heads
    }
    if differentiable:
        _derivatives.refuse_tangents({name: inputs[name] for name in trained.all if name in inputs})
    casts = _casts(models, {**inputs, **heads})
    device = inputs[trained.hidden].device
    call = Call(
        loss,
        trained,
        device,
        casts,
        differentiable,
        tracing.current.get(),
        client.interrupts(),
        heads,
        [model.weight for model in models],
    )
    return call, inputs


def _run(
    loss: dict[str, Any],
    given: Mapping[str, object],
    models: Sequence[InputNames],
    differentiable: Sequence[str],
    collectives: _vocab_group.Collectives | None,
) -> tuple[dict[str, Tensor], list[str]]:
    call, inputs = describe(loss, given, models, differentiable)
    call.collectives, trained = collectives, call.trained
    if torch.is_grad_enabled() and differentiable:
        for name in trained.all:
            if name in inputs and inputs[name].requires_grad:
                call.train(name, inputs[name].dtype)
    if trained.weight in call.gradients and inputs[trained.weight].is_leaf:
        call.weight = inputs[trained.weight]
        if (total := _gradient_sums.find(call.weight)) is not None:
            call.gradients[trained.weight] = _tensors.DTYPE_NUMBERS[torch.float32]
            call.in_block = total.blocks > 0
            total.steps += 1

    if call.gradients:
        values = (
            value if name in call.gradients else value.detach() for name, value in inputs.items()
        )
        outputs = _Function.apply(call, list(inputs), *values)
    else:
        outputs, _ = call.forward(inputs)
    return dict(zip(call.outputs, outputs, strict=True)), call.warnings
