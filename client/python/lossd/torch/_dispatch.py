"""Sends a call to autograd, or under torch.compile to the operators that its graph can hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lossd import _gradient_sums
from lossd.torch import _step
from lossd.torch._step import InputNames


def _is_plain(option: object) -> bool:
    if isinstance(option, dict):
        return all(_is_plain(each) for each in option.values())
    return option is None or type(option) in (bool, int, float, str, list, tuple)


def stays_in_graph(
    loss: Mapping[str, Mapping[str, Any]],
    given: Mapping[str, object],
    models: Sequence[InputNames],
    *groups: object,
) -> bool:
    """Whether Dynamo is tracing a call of plain tensors and numbers.

    Any other call ends the graph: named heads, process groups and sums on a server are Python
    objects that an operator cannot take, and a refusal has to be raised by the call itself.
    """
    if not torch.compiler.is_dynamo_compiling():
        return False
    given = _step.apart(given, models)
    return (
        all(group is None for group in groups)
        and all(x is None or type(x) in (Tensor, torch.nn.Parameter) for x in given.values())
        and _is_plain(loss)
        and not _gradient_sums.any_open()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def run_in_graph(
    loss: dict[str, Any],
    given: Mapping[str, object],
    models: Sequence[InputNames],
    differentiable: Sequence[str],
) -> dict[str, Tensor]:
    from lossd.torch import _operators

    return _operators.run(loss, _step.apart(given, models), models, differentiable)


def run(
    loss: dict[str, Any],
    given: Mapping[str, object],
    models: Sequence[InputNames],
    differentiable: Sequence[str],
    vocab_group: torch.distributed.ProcessGroup | None = None,
) -> tuple[dict[str, Tensor], list[str]]:
    """As `_step.run`."""
    if stays_in_graph(loss, given, models, vocab_group):
        return run_in_graph(loss, given, models, differentiable), []
    return _step.run(loss, given, models, differentiable, vocab_group=vocab_group)
