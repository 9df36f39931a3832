"""Runs a forward pass while the trainer goes on with its own work."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from lossd import _tensors
from lossd.errors import InvalidArgumentError
from lossd.torch import sampling

P = ParamSpec("P")
T = TypeVar("T")


@functools.lru_cache(maxsize=1)
def _threads(pid: int) -> ThreadPoolExecutor:
    """The pool is keyed by process id, because a forked child does not inherit its threads."""
    return ThreadPoolExecutor(4, "lossd")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """All calls share a stream, because PyTorch's allocator reuses memory only within one."""
    return torch.cuda.Stream(device)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, dict):
        yield from _tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in(vars(value))


def _modes() -> list[contextlib.AbstractContextManager[object]]:
    """This thread's inference, gradient and autocast modes, as contexts for a worker to enter."""
    modes: list[contextlib.AbstractContextManager[object]] = [
        torch.inference_mode(torch.is_inference_mode_enabled()),
        torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad(),
    ]
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        modes.append(torch.autocast(kind, torch.get_autocast_dtype(kind)))
    return modes


class Pending(Generic[T]):
    """What `submit` returns."""

    def __init__(self, function: Callable[[], T], inputs: list[Tensor]) -> None:
        self._inputs = [(tensor, _tensors.version(tensor)) for tensor in inputs]
        modes = _modes()
        device = next((tensor.device for tensor in inputs if tensor.is_cuda), None)
        side = None if device is None else _side_stream(device)
        ready = None if device is None else torch.cuda.current_stream(device).record_event()

        def run() -> tuple[T, torch.cuda.Event | None]:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                if side is None or ready is None:
                    return function(), None
                stack.enter_context(torch.cuda.stream(side))
                side.wait_event(ready)
                for tensor in inputs:
                    if tensor.device == device:
                        tensor.record_stream(side)
                return function(), side.record_event()

        self._device = device
        context = contextvars.copy_context()
        context.run(sampling.pin_mode)
        self._future = _threads(os.getpid()).submit(context.run, run)

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._future.done()

    def result(self) -> T:
        """Waits, then returns or raises what the function did, ready for the current stream."""
        value, finished = self._future.result()
        if any(_tensors.version(tensor) != was for tensor, was in self._inputs):
            raise InvalidArgumentError("submit: an argument was changed in place before result()")
        self._inputs = []
        if finished is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(finished)
            for tensor in _tensors_in(value):
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        return value


def submit(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Pending[T]:
    """Starts `logprobs`, `divergence` or a loss on another thread and stream, and returns at once.

    The call sees the present gradient, autocast and backward modes. Pass every tensor as an
    argument, and leave them unchanged until `result()`.
    """
    return Pending(functools.partial(function, *args, **kwargs), list(_tensors_in((args, kwargs))))
