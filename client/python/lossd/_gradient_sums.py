"""Weight gradients that wait on the server between micro-batches.

The sum stands for a part of `weight.grad`. So whatever reads or rewrites that before the sum has
come back, such as an optimiser, clipping or `zero_grad`, is an error.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lossd import _core, _tensors
from lossd.errors import Error, InvalidArgumentError, LossdWarning

_sums: dict[int, GradientSum] = {}  # by the id of the weight
# The codes with which a sum is lost, or finds no room.
_RECOVERABLE = ("failed_precondition", "not_found", "resource_exhausted", "data_loss")
# Guards `_sums` and each sum's counts and snapshot. It is never held while a server is called.
_lock = threading.RLock()


def _renew_locks() -> None:
    """In a forked child, which has none of the threads that may have held them."""
    global _lock
    _lock = threading.RLock()
    for total in _sums.values():
        total._turn = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


class GradientSum:
    """The part of one weight's gradient that a server holds, and the guards on its `.grad`.

    It is registered while an `accumulate` block is open, and after that until a backward pass has
    collected the sum. `core.terms()` counts the micro-batches in the sum.

    A sum without a `client` is one that lossd began by itself, in a trainer. It must not fail where
    a run without it would go on, so it can compute its terms again, and `zero_grad` discards it.
    """

    def __init__(self, client: _core.Client | None, weight: Tensor) -> None:
        self.client = client
        # Without a client, a function for each term on the server, which computes it again.
        self.repeats: list[Callable[[], Tensor]] | None = [] if client is None else None
        self.weight = weight
        self.core = _core.GradientSum()
        self.blocks = 0  # `accumulate` blocks that are open
        self.steps = 0  # losses that were given this weight
        self.reported = False  # an error has already said that the gradient is incomplete
        # `weight.grad` and its version after the latest backward pass.
        self._snapshot: tuple[weakref.ref[Tensor], int] | None = None
        self._turn = threading.RLock()
        self._in_turn = False
        self._writers: set[int] = set()  # threads in which autograd is adding to `weight.grad`
        with torch.inference_mode(False):  # The node has its hook only while it is kept alive.
            self._node = torch.autograd.graph.get_gradient_edge(weight).node
        self._hooks = (
            self._node.register_prehook(self._begin_write),
            weight.register_post_accumulate_grad_hook(self._take_snapshot),
        )

    def _begin_write(self, gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[0] is not None:
            with _lock:
                self._writers.add(threading.get_ident())

    def _take_snapshot(self, weight: Tensor) -> None:
        with _lock:
            self._writers.discard(threading.get_ident())
            grad = weight.grad
            if self.core.terms() and grad is not None:
                self._snapshot = weakref.ref(grad), grad._version

    def _grad_was_changed(self) -> bool:
        if self._snapshot is None or self._writers or not self.core.terms():
            return False
        grad = self.weight.grad
        # With `gradient_as_bucket_view`, DDP makes many gradients views of one buffer. They share
        # a version counter, so a view's may have moved because of another parameter.
        return (
            grad is None
            or grad is not self._snapshot[0]()
            or (grad._version != self._snapshot[1] and not grad._is_view())
        )

    def uncollected_error(self, when: str) -> Error:
        self.reported = True
        state = "was lost" if self.core.lost() else "was still on the server"
        error = Error(
            f"accumulate: the sum of {self.core.terms()} gradients of the head {state} "
            f"when {when}; run the last micro-batch outside the block, before gradients are used"
        )
        error.code = "failed_precondition"
        return error

    def check(self) -> None:
        """Raises if `.grad` was changed while the server held a part of it.

        Clearing `.grad` also discards the sum. That is no error once the trainer has been told
        that the gradient is incomplete, since it is how a trainer skips the failed step.
        """
        if not self._grad_was_changed():
            return
        known = self.reported or self.core.lost() or self.client is None
        error = self.uncollected_error("its .grad was cleared or changed")
        cleared = self.weight.grad is None or not self.weight.grad.any()
        if cleared:
            self.core.discard()
            self.unregister_if_empty()
        if not (known and cleared):
            raise error

    @contextlib.contextmanager
    def turn(self, began_in_block: bool) -> Iterator[bool]:
        """For one backward pass at a time. Gives whether it must add to the sum.

        Deciding and adding are one step, or a term could arrive after another thread had collected
        the sum, and nobody would fetch it.
        """
        with self._turn:
            try:
                with _lock:
                    self._in_turn = True
                    adds = began_in_block and self.blocks > 0
                yield adds
            finally:
                self._in_turn = False
                self.unregister_if_empty()

    def can_recover_from(self, error: Error) -> bool:
        has_all = self.repeats is not None and len(self.repeats) == self.core.terms()
        return has_all and error.code in _RECOVERABLE

    def recompute_onto(self, gradient: Tensor) -> Tensor:
        """Adds the terms to `gradient`, each computed again, and gives up the server's sum."""
        for repeat in self.repeats or ():
            gradient += repeat()
        self.core.discard()
        self.unregister_if_empty()
        return gradient

    def unregister_if_empty(self) -> None:
        with _lock:
            if self.core.terms() or self._in_turn:
                return
            if self.repeats:
                self.repeats.clear()
            self._snapshot, self.reported = None, False
            if not self.blocks and _sums.get(id(self.weight)) is self:
                for hook in self._hooks:
                    hook.remove()
                del _sums[id(self.weight)]

    def reaches_grad(self) -> bool:
        """Whether the running backward pass accumulates into `weight.grad`.

        It does not under `autograd.grad`, or under `backward(inputs=...)` without the weight.
        """
        node = torch.autograd.graph.get_gradient_edge(self.weight).node
        try:
            return bool(torch._C._will_engine_execute_node(node))
        except RuntimeError:
            return False


def any_open() -> bool:
    return len(_sums) > 0


def find(weight: object) -> GradientSum | None:
    """The weight's sum, if it still has one after `check`."""
    with _lock:
        total = _sums.get(id(weight))
        if total is not None:
            total.check()
        return _sums.get(id(weight))


def has_other_hooks(weight: Tensor) -> bool:
    """Whether someone else has a hook on the weight, which expects each micro-batch's gradient."""
    own = id(weight) in _sums
    return bool(weight._backward_hooks) or len(weight._post_accumulate_grad_hooks or ()) > own


@functools.cache
def _watch_optimisers() -> None:
    """Makes every optimiser refuse to step a weight whose sum is still on a server."""

    def refuse(optimiser: torch.optim.Optimizer) -> None:
        for total in list(_sums.values()):
            if total.core.terms() and any(
                each is total.weight for group in optimiser.param_groups for each in group["params"]
            ):
                raise total.uncollected_error("the optimiser took its step")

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
def adding(client: _core.Client | None, weight: Tensor) -> Iterator[GradientSum]:
    """A step whose two passes both run in such a block adds its weight gradient to the sum."""
    _watch_optimisers()
    with _lock:
        total = _sums[id(weight)] = find(weight) or GradientSum(client, weight)
        total.blocks += 1
    try:
        yield total
    finally:
        with _lock:
            total.blocks -= 1
            total.unregister_if_empty()


@contextlib.contextmanager
def accumulate(client: _core.Client, weight: Tensor) -> Iterator[None]:
    _check_weight(weight)
    with adding(client, weight) as total:
        steps = total.steps
        yield
    if total.steps == steps and torch.is_grad_enabled():
        message = "accumulate: no loss in the block was given this very tensor as its head"
        warnings.warn(message, LossdWarning, stacklevel=3)


def discard_all(client: _core.Client) -> None:
    """Discards a closing client's sums. Raises if no error has yet reported one as incomplete."""
    error = None
    for total in list(_sums.values()):
        if total.client is client and total.core.terms():
            if not (total.reported or total.core.lost()):
                error = total.uncollected_error("the client was closed")
            total.core.discard()
            total.unregister_if_empty()
    if error is not None:
        raise error
