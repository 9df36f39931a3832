"""A Hugging Face model's head under the `ColwiseParallel` of PyTorch or of Transformers.

Both make the weight a DTensor that is sharded by rows, replicate the head's input, and gather its
logits. PyTorch does the last two in hooks, and Transformers in a wrapper of `forward`. lossd runs
the first of them, and needs no second, as its loss is over the whole vocabulary already.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lossd._trainers.logits import Operands
from lossd._trainers.patching import replaced
from lossd.errors import InvalidArgumentError
from lossd.torch._vocab_group import is_dtensor

_TORCH_HOOK = "distribute_module.<locals>.<lambda>"
_TRANSFORMERS_FORWARD = "TensorParallelLayer.install_forward.<locals>.tp_forward"


@dataclasses.dataclass(frozen=True)
class Style:
    """What tensor parallelism has added to a head."""

    forward: Callable[..., Any]  # the head's own
    prepare_input: Callable[[Tensor], Any]

    def whole_input(self, input: Tensor) -> Tensor:
        """All rows, also under sequence parallelism. Their gradient is taken to be summed."""
        prepared = self.prepare_input(input)
        whole: Tensor = prepared.full_tensor() if is_dtensor(prepared) else prepared
        return whole


def _named(function: object, name: str) -> bool:
    return getattr(function, "__qualname__", "") == name


def _require_colwise(style: str, output_layout: Any) -> None:
    if style != "ColwiseParallel":
        got = style
    elif output_layout.is_replicate() or output_layout.is_shard(-1) or output_layout.is_shard(2):
        return
    else:
        got = f"logits with the layout {output_layout!r}"
    raise InvalidArgumentError(
        f"the head: got {got}, want ColwiseParallel, with logits that are replicated or sharded "
        "by vocabulary"
    )


def style_of(linear: Any, forward: Callable[..., Any]) -> Style | None:
    """None if the head is not parallelised. Refuses any other style than by columns."""
    if _named(forward, _TRANSFORMERS_FORWARD):
        given = inspect.getclosurevars(forward).nonlocals
        style, mesh = given["self"], given["mesh"]
        _require_colwise(type(style).__name__, getattr(style, "output_layouts", None))
        prepare = style.transform_inputs_pre_forward
        return Style(given["original_forward"], lambda x: prepare(linear, (x,), {}, mesh)[0][0])
    before = [hook for hook in linear._forward_pre_hooks.values() if _named(hook, _TORCH_HOOK)]
    after = [hook for hook in linear._forward_hooks.values() if _named(hook, _TORCH_HOOK)]
    if not before and not after:
        return None
    # A partial of the style's static method, whose first argument is the output's layouts.
    finish: Any = inspect.getclosurevars(after[0]).nonlocals["output_fn"] if after else None
    if len(before) != 1 or len(after) != 1 or not hasattr(finish, "func"):
        _require_colwise("a parallel style of its own", None)
    _require_colwise(finish.func.__qualname__.split(".")[0], finish.args[0][0])
    return Style(forward, lambda x: before[0](linear, (x,)))


@contextlib.contextmanager
def without_hooks(linear: Any) -> Iterator[None]:
    """Takes PyTorch's two hooks off the head for the block. Any others stay."""
    with contextlib.ExitStack() as stack:
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(linear, name)
            others = [(key, hook) for key, hook in hooks.items() if not _named(hook, _TORCH_HOOK)]
            if len(others) < len(hooks):
                stack.enter_context(replaced(linear, name, collections.OrderedDict(others)))
        yield


def with_group(operands: Operands) -> tuple[Operands, ProcessGroup | None]:
    """The operands and `vocab_group` for a loss. A weight that is whole on this rank needs none."""
    weight: Any = operands.weight
    if not is_dtensor(weight):
        return operands, None
    mesh = weight.device_mesh
    for dim, placement in enumerate(weight.placements):
        if mesh.size(dim) > 1 and not placement.is_replicate():
            return operands, mesh.get_group(dim)
    bias: Any = operands.bias
    whole_bias = bias.full_tensor() if is_dtensor(bias) else bias
    return operands._replace(weight=weight.full_tensor(), bias=whole_bias), None
