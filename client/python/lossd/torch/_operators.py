"""A call as two torch.library operators, which torch.compile keeps in its graph.

It is imported only while Dynamo traces a call, as it loads the compiler.

`lossd::forward` returns the loss's outputs, and last a ticket: a tensor that holds the number of
the open step. The graph saves it for `lossd::backward` like any other, and the step ends with it.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lossd import _core, _tensors
from lossd.errors import LossdWarning
from lossd.torch import _step
from lossd.torch._step import InputNames


class _Spec(NamedTuple):
    """All of a call but its tensors. The operators take it as JSON."""

    loss: dict[str, Any]
    inputs: list[str]
    models: list[list[str]]
    differentiable: list[str]
    trained: list[str]  # the inputs that get a gradient
    autocast: int | None  # the number of its dtype, if it was on


class _Outline(NamedTuple):
    outputs: list[str]
    saved: list[str]  # the inputs that the backward pass reads


_outlines: dict[str, _Outline] = {}  # by spec, from when its call was traced or run
_steps: dict[int, tuple[_step.Call, _core.Step]] = {}  # by ticket
_tickets = itertools.count()
_warned: set[str] = set()

# A call reads its ids on the host, so no CUDA graph can hold it. PyTorch 2.6 has no such tag.
_TAGS = [tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"]
torch.library.define("lossd::forward", "(Tensor[] inputs, str spec) -> Tensor[]", tags=_TAGS)
torch.library.define(
    "lossd::backward",
    "(Tensor[] saved, Tensor?[] upstream, Tensor ticket, str spec) -> Tensor[]",
    tags=_TAGS,
)


def run(
    loss: Mapping[str, Mapping[str, Any]],
    given: Mapping[str, Any],
    models: Sequence[InputNames],
    differentiable: Sequence[str],
) -> dict[str, Tensor]:
    """`_step.run` for Dynamo to trace. It gives its warnings itself, when it runs."""
    inputs = {name: value for name, value in given.items() if value is not None}
    trains = torch.is_grad_enabled() and len(differentiable) > 0
    trained = [n for n in models[0].all if trains and n in inputs and inputs[n].requires_grad]
    kind = inputs[models[0].hidden].device.type
    spec = _encode(
        _constant(loss),
        list(inputs),
        [list(model) for model in models],
        list(differentiable),
        trained,
        _tensors.DTYPE_NUMBERS[torch.get_autocast_dtype(kind)]
        if torch.is_autocast_enabled(kind)
        else None,
    )
    tensors = [value if name in trained else value.detach() for name, value in inputs.items()]
    results = torch.ops.lossd.forward(tensors, spec)
    return {name: results[index] for index, name in enumerate(_outputs_of(spec))}


def _constant(option: Any) -> Any:
    """Dynamo makes a number symbolic once it has seen it change."""
    if isinstance(option, dict):
        return {name: _constant(value) for name, value in option.items()}
    return guard_scalar(option) if isinstance(option, (int, float)) else option


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode(*fields: Any) -> str:
    return json.dumps(fields)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _outputs_of(spec: str) -> tuple[str, ...]:
    return tuple(_outlines[spec].outputs)


@functools.cache
def _decode(spec: str) -> _Spec:
    return _Spec(*json.loads(spec))


def _forward(tensors: list[Tensor], text: str) -> list[Tensor]:
    spec = _decode(text)
    given = dict(zip(spec.inputs, tensors, strict=True))
    models = [InputNames(*names) for names in spec.models]
    # A compiled graph runs with autocast off.
    dtype = None if spec.autocast is None else _tensors.dtype_of(spec.autocast)
    with torch.autocast(given[models[0].hidden].device.type, dtype, enabled=dtype is not None):
        call, inputs = _step.describe(spec.loss, given, models, spec.differentiable)
    for name in spec.trained:
        call.train(name, inputs[name].dtype)
    outputs, step = call.forward(inputs)
    _outlines.setdefault(text, _Outline(call.outputs, step.needs() if step else []))
    for message in call.warnings:
        if message not in _warned:
            _warned.add(message)
            warnings.warn(f"{next(iter(spec.loss))}: {message}", LossdWarning, stacklevel=1)
    number = next(_tickets)
    ticket = torch.tensor([number], device="cpu")
    if step is not None:
        _steps[number] = call, step
        weakref.finalize(ticket.untyped_storage(), _steps.pop, number)
    return [*outputs, ticket]


def _backward(
    saved: list[Tensor], upstream: list[Tensor | None], ticket: Tensor, text: str
) -> list[Tensor]:
    call, step = _steps[int(ticket)]
    inputs = dict(zip(_outlines[text].saved, saved, strict=True))
    flowing = zip(call.outputs, upstream, strict=True)
    gradients = call.backward(
        step,
        {name: value for name, value in inputs.items() if _tensors.has_storage(value)},
        {name: value for name, value in flowing if value is not None},
    )
    return [gradients[name].to(inputs[name].dtype) for name in _decode(text).trained]


def _example_size(size: int | torch.SymInt) -> int:
    """What a symbolic size is in the call being traced. Unlike `int`, this fixes nothing."""
    if isinstance(size, int):
        return size
    return 2 if size.node.hint is None else int(size.node.hint)  # None: it depends on values


def _example(name: str, tensor: Tensor, spec: _Spec, positions: int) -> Tensor:
    """A host tensor like the input, with values that the core accepts."""
    example = torch.empty([*map(_example_size, tensor.shape)], dtype=tensor.dtype, device="cpu")
    if any(name in InputNames(*model).all for model in spec.models):
        return example  # It is large, and is not read.
    if name == "cu_seqlens":
        example.fill_(positions)[:1] = 0
        return example
    return example.fill_(1 if example.is_floating_point() else 0)


def _symbolic(shape: Sequence[int], like: Sequence[Sequence[Any]]) -> list[Any]:
    """An output's example shape, with the symbolic sizes of the first of `like` that begins it."""
    for sizes in like:
        if [*map(_example_size, sizes)] == shape[: len(sizes)] and len(sizes) > 0:
            return [*sizes, *shape[len(sizes) :]]
    return list(shape)


def _fake_forward(tensors: list[Tensor], text: str) -> list[Tensor]:
    """Asks the core which outputs a call of the example's sizes has."""
    spec = _decode(text)
    inputs = dict(zip(spec.inputs, tensors, strict=True))
    hidden = inputs[spec.models[0][0]]
    positions = math.prod(map(_example_size, hidden.shape[:-1]))
    with torch.utils._python_dispatch._disable_current_modes():
        examples = {name: _example(name, value, spec, positions) for name, value in inputs.items()}
        outputs, saved = _core.outline(spec.loss, _tensors.views(examples))
    _outlines[text] = _Outline(list(outputs), saved)

    # An output has a value for each entry of a matrix, each score id, each position or each pair.
    whole = hidden if not spec.models[0][1] else inputs.get("score_ids", hidden[..., 0])
    pairs = (len(inputs["cu_seqlens"]) - 1 if "cu_seqlens" in inputs else hidden.shape[0]) // 2
    results = []
    for name, (number, shape) in outputs.items():
        like = [*([] if name.startswith("top_") else [whole.shape]), hidden.shape[:-1], [pairs]]
        results.append(hidden.new_empty(_symbolic(shape, like), dtype=_tensors.dtype_of(number)))
    return [*results, torch.empty(1, dtype=torch.int64, device="cpu")]


def _fake_backward(
    saved: list[Tensor], upstream: list[Tensor | None], ticket: Tensor, text: str
) -> list[Tensor]:
    inputs = dict(zip(_outlines[text].saved, saved, strict=True))
    return [inputs[name].new_empty(inputs[name].shape) for name in _decode(text).trained]


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    tensors, ctx.spec = inputs
    spec, outline = _decode(ctx.spec), _outlines[ctx.spec]
    ctx.save_for_backward(*(tensors[spec.inputs.index(name)] for name in outline.saved), output[-1])
    ctx.set_materialize_grads(False)
    named = zip(outline.outputs, output, strict=False)
    ctx.mark_non_differentiable(*(out for name, out in named if name not in spec.differentiable))


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    spec = _decode(ctx.spec)
    *saved, ticket = ctx.saved_tensors
    results = torch.ops.lossd.backward(saved, upstream[:-1], ticket, ctx.spec)
    gradients = dict(zip(spec.trained, results, strict=True))
    return [gradients.get(name) for name in spec.inputs], None


torch.library.register_kernel("lossd::forward", None, _forward)
torch.library.register_kernel("lossd::backward", None, _backward)
torch.library.register_fake("lossd::forward", _fake_forward)
torch.library.register_fake("lossd::backward", _fake_backward)
torch.library.register_autograd("lossd::forward", _differentiate, setup_context=_save)
