"""Processes that form a torch.distributed world, and run the functions that a test sends them."""

import contextlib
import datetime
import importlib
import multiprocessing.connection
import os
import pkgutil
import signal
import traceback
import warnings
from unittest import mock

import torch
import torch.distributed as dist

import lossd

TIMEOUT = datetime.timedelta(seconds=120)


def _serve(rank, size, device, store, pipe):
    # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
    os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    warnings.simplefilter("error", lossd.LossdWarning)
    warnings.simplefilter("ignore", lossd.BadStepWarning)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{store}", TIMEOUT, world_size=size, rank=rank)
    groups = {count: dist.new_group(list(range(count)), TIMEOUT) for count in range(2, size)}
    groups[size] = dist.group.WORLD
    while True:
        count, name, arguments = pipe.recv()
        try:
            function = pkgutil.resolve_name(name)
            with warnings.catch_warnings():
                pipe.send((function(groups[count], device, *arguments), None))
        except BaseException:  # pytest's own failures are no `Exception`
            pipe.send((None, f"on rank {rank}: {traceback.format_exc()}"))


def _launch(module, device, store, pipes):
    """Forks the ranks, so that they share the seconds that imports take."""
    os.setsid()
    if device == "cpu":  # An import may look for GPUs, after which a fork cannot use them.
        importlib.import_module(module)
    for rank, pipe in enumerate(pipes):
        if os.fork() == 0:
            try:
                for other in set(pipes) - {pipe}:
                    other.close()
                _serve(rank, len(pipes), device, store, pipe)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        pipe.close()
    for _ in pipes:
        os.wait()


class RankPool(contextlib.AbstractContextManager):
    """Runs functions of `module`. Starts on first use, and again after a failure."""

    def __init__(self, module, size, device, folder):
        self.size, self._module, self._device, self._folder = size, module, device, folder
        self._launcher, self._pipes, self._starts = None, [], 0

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(self.size)), strict=True)
        self._starts += 1
        arguments = self._module, self._device, self._folder / f"store-{self._starts}", theirs
        self._launcher = context.Process(target=_launch, args=arguments)
        settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        settings |= {"CUDA_VISIBLE_DEVICES": ""} if self._device == "cpu" else {}
        with mock.patch.dict(os.environ, settings):
            self._launcher.start()
        for pipe in theirs:
            pipe.close()

    def run(self, count, function, *arguments):
        """Each result of `function(group, device, *arguments)` on the first `count` ranks.

        The function may be given by its name, so that this process need not import its module.
        """
        if self._launcher is None:
            self._start()
        name = f"{self._module}:{getattr(function, '__name__', function)}"
        pipes, results = self._pipes[:count], {}
        try:
            for pipe in pipes:
                pipe.send((count, name, arguments))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, 2 * TIMEOUT.seconds)
                assert ready, "a rank hangs"
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    assert failure is None, failure
        except BaseException:
            self.__exit__()
            raise
        return [results[pipe] for pipe in pipes]

    def __exit__(self, *exception):
        if self._launcher is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._launcher.pid, signal.SIGKILL)
            self._launcher.kill()  # in case it has no process group yet
            self._launcher.join()
        self._launcher, self._pipes = None, []


def rows_of(tensor, rows, group):
    """This rank's part of a tensor whose ranks have these numbers of `rows`."""
    return tensor.split(list(rows))[group.rank()]


def same_on_all_ranks(tensors, group):
    own = torch.cat([each.detach().reshape(-1).contiguous().view(torch.uint8) for each in tensors])
    parts = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(parts, own, group)
    assert all(torch.equal(part, own) for part in parts)
