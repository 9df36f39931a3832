"""Time, memory and error of one workload's contenders."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workloads import WORKLOADS, Step, Workload, randn, rounded_logits

Row = dict[str, Any]

REPEATS = 7
# The float32 reference holds whole logits, so larger runs go without an error figure.
LARGEST_CHECKED = 16_384


def milliseconds(function: Callable[[], object]) -> float:
    """By the wall clock, from an idle GPU to an idle GPU."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def medians(*functions: Callable[[], object], repeats: int = REPEATS) -> list[float]:
    """Takes turns, because a GPU's clock drifts with its temperature. The first turn warms up."""
    turns = [[milliseconds(function) for function in functions] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*turns[1:], strict=True)]


def differentiate(step: Step, trained: Sequence[Tensor]) -> Sequence[Tensor]:
    """The gradients, or the loss if nothing is trained."""
    loss = step()
    return torch.autograd.grad(loss, trained) if trained else [loss]


def floor_of(workload: Workload) -> Callable[[], None]:
    """The unavoidable products through cuBLAS, in blocks of at most 16,384 rows."""
    pairs = [(x.detach().flatten(0, -2), w.detach()) for x, w in workload.products]
    x, w = pairs[0]
    logits = randn(min(len(x), 16_384), len(w))
    of_x, of_w = torch.empty_like(x[: len(logits)]), torch.empty_like(w)
    moving = x[: workload.rows_with_gradient].split(len(logits)) if workload.trained else ()

    def run() -> None:
        for hidden, weight in pairs:
            for block in hidden.split(len(logits)):
                torch.mm(block, weight.T, out=logits[: len(block)])
        for block in moving:
            torch.mm(logits[: len(block)], w, out=of_x[: len(block)])
            torch.mm(logits[: len(block)].T, block, out=of_w)

    return run


def exact_results(workload: Workload) -> Sequence[Tensor]:
    """With float32 logits and gradients. TF32 is exact on bf16, and costs 3e-4 going back."""

    def logits(*arguments: Tensor) -> Tensor:
        return torch.nn.functional.linear(*(each.float() for each in arguments))

    originals = [tensor.data for tensor in workload.trained]
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        for tensor in workload.trained:
            tensor.data = tensor.data.float()
        return differentiate(lambda: workload.plain(logits), workload.trained)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        for tensor, original in zip(workload.trained, originals, strict=True):
            tensor.data = original


def step_of(workload: Workload, contender: str) -> Step | None:
    def plain() -> Tensor:
        return workload.plain(rounded_logits)

    if contender in ("eager", "compile"):
        return plain if contender == "eager" else torch.compile(plain, dynamic=False)
    if contender == "lossd-lean":
        import lossd.torch

        return lossd.torch.execution(workspace=workload.lean_workspace)(workload.fused["lossd"]())
    return workload.fused[contender]() if contender in workload.fused else None


def measure_one(workload: Workload, step: Step, exact: Sequence[Tensor] | None) -> Row:
    run = functools.partial(differentiate, step, workload.trained)
    slow = min(milliseconds(run), milliseconds(run)) > 400
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = run()
    mebibytes = (torch.cuda.max_memory_allocated() - before) / 2**20
    error = None
    if exact is not None:
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(results, exact, strict=True))
    del results
    ms, floor = medians(run, floor_of(workload), repeats=1 if slow else REPEATS)
    return {"ms": ms, "floor_ms": floor, "mebibytes": mebibytes, "error": error}


def measure(name: str, tokens: int, contenders: Sequence[str]) -> list[Row]:
    """A peer that cannot run gets a row saying why. A failure of lossd is raised."""
    torch.manual_seed(0)
    workload = WORKLOADS[name](tokens)
    exact = exact_results(workload) if tokens <= LARGEST_CHECKED else None
    rows = []
    for contender in contenders:
        row: Row = {"workload": name, "tokens": tokens, "contender": contender}
        gc.collect()
        torch.cuda.empty_cache()
        try:
            step = step_of(workload, contender)
            if step is not None:
                rows.append(row | measure_one(workload, step, exact))
        except Exception as error:
            if contender.startswith("lossd"):
                raise
            rows.append(row | {"failure": f"{type(error).__name__}: {str(error)[:80]}"})
    return rows
