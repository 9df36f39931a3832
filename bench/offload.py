"""What a server on this host costs and saves. Each figure has its baseline from the same run."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import lossd
import lossd.torch
from lossd._command import PROGRAM
from measure import Row, differentiate, medians
from workloads import VOCAB, WORKLOADS, model, randn

TOKENS, WIDTH = 16_384, 4096
TRANSPORTS = ("cuda_ipc", "shm", "grpc")


@contextlib.contextmanager
def server(*more: str, device: str = "cuda") -> Iterator[str]:
    with tempfile.NamedTemporaryFile() as log:
        flags = (f"--device={device}", "--listen=127.0.0.1:0", "--metrics-listen=off")
        process = subprocess.Popen([PROGRAM, "serve", *flags, *more], stderr=log)
        try:
            while not (found := re.search(r"listening on (\S+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.05)
            yield found[1]
        finally:
            process.terminate()
            process.wait()


def through(address: str, transport: str, function: Callable[[], object]) -> Callable[[], None]:
    """Sends one function's losses to the server, so that it can take turns with a local one."""

    def run() -> None:
        os.environ.update(LOSSD_ADDRESS=address, LOSSD_TRANSPORT=transport)
        try:
            function()
        finally:
            del os.environ["LOSSD_ADDRESS"], os.environ["LOSSD_TRANSPORT"]

    return run


def nudged(weight: Tensor, function: Callable[[], object]) -> Callable[[], None]:
    """Changes the weight first, as an optimiser would."""

    def run() -> None:
        weight.data[0].normal_(std=0.05)
        function()

    return run


def steps(address: str) -> Iterator[Row]:
    """A step that trains the head, in process and over each transport."""
    for name in ("grpo", "logprobs"):
        workload = WORKLOADS[name](TOKENS)
        step = functools.partial(differentiate, workload.fused["lossd"]()[0], workload.trained)
        local = nudged(workload.trained[1], step)
        for transport in TRANSPORTS if name == "logprobs" else TRANSPORTS[:1]:
            repeats = 9 if transport == "cuda_ipc" else 3
            base, ms = medians(local, through(address, transport, local), repeats=repeats)
            yield {
                "step": name,
                "transport": transport,
                "ms": ms,
                "local_ms": base,
                "ratio": ms / base,
            }


def bandwidths(address: str) -> Iterator[Row]:
    """A head goes up and its gradient comes down, for one token. Hashes and products count too."""
    x, w, ids = model(1, WIDTH)
    pinned = torch.empty_like(w, device="cpu", pin_memory=True)
    (copy,) = medians(lambda: pinned.copy_(w.detach()), repeats=3)
    for transport in TRANSPORTS:
        with lossd.connect(address, transport=transport):
            pending: list[Tensor] = []

            def forward(pending: list[Tensor] = pending) -> None:
                logp = lossd.torch.logprobs(x.detach(), w, ids).logp
                assert logp is not None
                pending.append(logp.sum())

            def backward(pending: list[Tensor] = pending) -> None:
                torch.autograd.grad(pending.pop(), w)

            up, down = medians(nudged(w, forward), backward, repeats=3)
        yield {
            "transport": transport,
            "up_gb_per_s": w.nbytes / up / 1e6,
            "down_gb_per_s": w.nbytes / down / 1e6,
            "pinned_copy_gb_per_s": w.nbytes / copy / 1e6,
        }


def frozen_steps(address: str) -> Iterator[Row]:
    """A step on a named head, beside the same bytes with a head too small to take time."""
    x, w, ids = model(TOKENS, WIDTH)
    loss = lossd.torch.FusedLinearCrossEntropyLoss()

    def step(head: Tensor | lossd.Head, targets: Tensor) -> Callable[[], object]:
        return lambda: torch.autograd.grad(loss(head, x.flatten(0, 1), targets.flatten()), x)

    (local,) = medians(step(w.detach(), ids))
    with lossd.connect(address) as client:
        client.put_head("frozen", w)
        client.put_head("tiny", w[:8])
    for transport in TRANSPORTS:
        with lossd.connect(address, transport=transport) as client:
            ms, moving = medians(
                step(client.head("frozen"), ids), step(client.head("tiny"), ids % 8)
            )
        yield {
            "frozen head over": transport,
            "ms": ms,
            "moving_ms": moving,
            "ratio": ms / moving,
            "local_ms": local,
        }


def teacher_memory(address: str) -> Iterator[Row]:
    """The trainer's peak, with its hidden states, its own head and their gradients."""
    torch.cuda.empty_cache()
    start = torch.cuda.memory_allocated()
    x, w, ids = model(TOKENS // 2, WIDTH // 2)
    teacher_x = randn(*ids.shape, WIDTH)

    def peak(teacher: Tensor | lossd.Head) -> float:
        torch.cuda.reset_peak_memory_stats()
        loss = lossd.torch.divergence(x, w, teacher_x, teacher).divergence.mean()
        torch.autograd.grad(loss, (x, w))
        return (torch.cuda.max_memory_allocated() - start) / 2**20

    weights = [randn(VOCAB, WIDTH, std=3 / 64)]
    local = peak(weights[0])
    with lossd.connect(address) as client:
        named = peak(client.put_head("teacher", weights.pop()))
        shared = client.status()["shared_bytes"] / 2**20
    yield {
        "teacher_named_mib": named,
        "teacher_local_mib": local,
        "own_tensors_mib": (2 * x.nbytes + 2 * w.nbytes + teacher_x.nbytes) / 2**20,
        "shared_with_server_mib": shared,
    }


def accumulated(address: str) -> Iterator[Row]:
    """Sixteen micro-batches of 1,024 tokens: the bytes beyond their own, in weights."""
    x, w, ids = model(TOKENS, WIDTH)
    loss = lossd.torch.FusedLinearCrossEntropyLoss()
    for summed in (True, False):
        with lossd.connect(address, transport="shm") as client:
            w.data[0].normal_(std=0.05)
            for index, (rows, targets) in enumerate(zip(x.detach(), ids, strict=True)):
                inside = summed and index < len(x) - 1
                with client.accumulate(w) if inside else contextlib.nullcontext():
                    loss(w, rows.requires_grad_(), targets).backward()
            sent, received = ((each - x.nbytes) / w.nbytes for each in client.traffic)
        yield {"accumulate": summed, "weights_sent": sent, "gradients_received": received}


def offload() -> list[Row]:
    with server() as address:
        parts = (steps, bandwidths, frozen_steps, teacher_memory, accumulated)
        return [row for part in parts for row in part(address)]
