"""Runs a forward pass while the trainer goes on with its own work."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import dataclasses
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from lossd import _core, _tensors
from lossd.errors import Error, InvalidArgumentError
from lossd.torch import _vocab_group, sampling

P = ParamSpec("P")
T = TypeVar("T")


class _Workers:
    """Threads that do not hold up the program's end, as those of a `ThreadPoolExecutor` would."""

    def __init__(self, count: int) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name=f"lossd_{index}", daemon=True)
            for index in range(count)
        ]
        self._stopped = False
        for thread in self._threads:
            thread.start()
        atexit.register(self._stop)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        if self._stopped:
            raise Error("submit: the program is exiting")
        future: Future[T] = Future()
        self._calls.put((function, future))
        return future

    def _work(self) -> None:
        while call := self._calls.get():
            self._run(*call)
            del call  # An idle thread must not keep tensors alive.

    def _run(self, function: Callable[[], T], future: Future[T]) -> None:
        if self._stopped:
            future.cancel()
            return
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
            del function, future  # The error's traceback has this frame.

    def _stop(self) -> None:
        """Waits for the threads, as PyTorch aborts in one that outlives the interpreter."""
        self._stopped = True
        _core.end_other_threads_calls()
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join()


@functools.lru_cache(maxsize=1)
def _workers(pid: int) -> _Workers:
    """Keyed by process id, because a forked child does not inherit the threads."""
    return _Workers(4)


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

        self._device, self._pid = device, os.getpid()
        context = contextvars.copy_context()
        context.run(sampling.pin_mode)
        context.run(_vocab_group.in_background.set, True)
        self._future = _workers(self._pid).submit(functools.partial(context.run, run))

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return os.getpid() != self._pid or self._future.done()

    def result(self) -> T:
        """Waits, then returns or raises what the function did, ready for the current stream."""
        if os.getpid() != self._pid:
            error = Error("submit: this process was forked from the one that made the call")
            error.code = "failed_precondition"
            raise error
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
    argument, and leave them unchanged until `result()`. Ctrl-C and the end of the program both end
    the call.
    """
    return Pending(functools.partial(function, *args, **kwargs), list(_tensors_in((args, kwargs))))
