"""Weight gradients that wait on the server between micro-batches.

The sum stands for a part of `weight.grad`. So whatever reads or rewrites that before the sum has
come back, such as an optimiser, clipping or `zero_grad`, is an error.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lossd import _core
from lossd.errors import Error, InvalidArgumentError, LossdWarning
from lossd.torch import _tensors

_sums: dict[int, Sum] = {}  # by the id of the weight


class Sum:
    """Exists while a block is open, and then for as long as the server has terms."""

    def __init__(self, client: _core.Client, weight: Tensor) -> None:
        self.client = client
        self.weight = weight
        self.core = _core.GradientSum()
        self.blocks = 0
        self.steps = 0
        self.told = False  # an error has said that the gradients are incomplete
        self._seen: tuple[weakref.ref[Tensor], int] | None = None  # as autograd left `.grad`
        self._hook = weight.register_post_accumulate_grad_hook(self._note)

    def _note(self, weight: Tensor) -> None:
        grad = weight.grad
        if self.core.terms() and grad is not None:
            self._seen = weakref.ref(grad), grad._version

    def _disturbed(self) -> bool:
        if self._seen is None or not self.core.terms():
            return False
        grad = self.weight.grad
        # Views of one of DDP's buckets share a version.
        return (
            grad is None
            or grad is not self._seen[0]()
            or (grad._version != self._seen[1] and not grad._is_view())
        )

    def uncollected(self, when: str) -> Error:
        self.told = True
        state = "was lost" if self.core.lost() else "was still on the server"
        error = Error(
            f"accumulate: the sum of {self.core.terms()} gradients of the head {state} "
            f"when {when}; run the last micro-batch outside the block, before gradients are used"
        )
        error.code = "failed_precondition"
        return error

    def check(self) -> None:
        """Starts afresh if the trainer has cleared its gradients, and raises unless it knew why."""
        if not self._disturbed():
            return
        known = self.told or self.core.lost()
        error = self.uncollected("its .grad was cleared or changed")
        cleared = self.weight.grad is None or not self.weight.grad.any()
        if cleared:
            self.core.discard()
            self.tidy()
        if not (known and cleared):
            raise error

    def tidy(self) -> None:
        if self.core.terms():
            return
        self._seen, self.told = None, False
        if not self.blocks and _sums.get(id(self.weight)) is self:
            self._hook.remove()
            del _sums[id(self.weight)]

    def reaches_grad(self) -> bool:
        """During a backward pass: false under `autograd.grad`, or `inputs` without the weight."""
        node = torch.autograd.graph.get_gradient_edge(self.weight).node
        try:
            return bool(torch._C._will_engine_execute_node(node))
        except RuntimeError:
            return False


def find(weight: object) -> Sum | None:
    total = _sums.get(id(weight))
    if total is not None:
        total.check()
    return _sums.get(id(weight))


@functools.cache
def _watch_optimisers() -> None:
    def refuse(optimiser: torch.optim.Optimizer) -> None:
        for total in list(_sums.values()):
            if total.core.terms() and any(
                each is total.weight for group in optimiser.param_groups for each in group["params"]
            ):
                raise total.uncollected("the optimiser took its step")

    def before(optimiser: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        # A closure runs the last micro-batch inside the step.
        if not any(map(callable, (*args, *kwargs.values()))):
            refuse(optimiser)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(lambda optimiser, args, kwargs: refuse(optimiser))


def _check_weight(weight: Tensor) -> None:
    if type(weight).__name__ == "DTensor" or getattr(weight, "_fsdp_flattened", False):
        want = "a plain one; under FSDP, leave `accumulate` out"
        raise InvalidArgumentError(f"weight: got a sharded parameter, want {want}")
    _tensors.check("weight", weight)
    if weight.dim() != 2 or not (weight.is_leaf and weight.requires_grad):
        want = "the head's own [V, H] parameter, which requires a gradient and is not sharded"
        raise InvalidArgumentError(f"weight: got a frozen, derived or flat tensor, want {want}")


@contextlib.contextmanager
def accumulate(client: _core.Client, weight: Tensor) -> Iterator[None]:
    _check_weight(weight)
    _watch_optimisers()
    total = _sums[id(weight)] = find(weight) or Sum(client, weight)
    steps = total.steps
    total.blocks += 1
    try:
        yield
    finally:
        total.blocks -= 1
        total.tidy()
    if total.steps == steps and torch.is_grad_enabled():
        message = "accumulate: no loss in the block was given this very tensor as its head"
        warnings.warn(message, LossdWarning, stacklevel=3)


def abandon(client: _core.Client) -> None:
    """For a client that closes. Raises if it leaves a sum behind that nobody was told of."""
    error = None
    for total in list(_sums.values()):
        if total.client is client and total.core.terms():
            if not (total.told or total.core.lost()):
                error = total.uncollected("the client was closed")
            total.core.discard()
            total.tidy()
    if error is not None:
        raise error
