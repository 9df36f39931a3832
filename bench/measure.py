"""Time, memory and error of one workload's contenders."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heads import find
from workloads import WORKLOADS, Step, Workload, randn, rounded_logits

Row = dict[str, Any]

REPEATS = 5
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
    """The unavoidable GEMMs in bf16 through cuBLAS, in blocks of at most 16,384 rows."""
    pairs = [
        (x.detach().flatten(0, -2).bfloat16(), w.detach().bfloat16()) for x, w in workload.products
    ]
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
            if workload.products[0][1].requires_grad:
                torch.mm(logits[: len(block)].T, block, out=of_w)

    return run


def exact_results(workload: Workload) -> Sequence[Tensor]:
    """With float32 logits and gradients. TF32 is exact on 16 bits, and costs 3e-4 going back."""

    def logits(*arguments: Tensor) -> Tensor:
        return torch.nn.functional.linear(*(each.float() for each in arguments))

    compute = workload.products[0][0].dtype
    originals = [tensor.data for tensor in workload.trained]
    torch.backends.cuda.matmul.allow_tf32 = compute != torch.float32
    try:
        for tensor in workload.trained:
            tensor.data = tensor.data.to(compute).float()
        return differentiate(lambda: workload.loss_scale * workload.plain(logits), workload.trained)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        for tensor, original in zip(workload.trained, originals, strict=True):
            tensor.data = original


def steps_of(workload: Workload, contender: str) -> list[Step]:
    """A contender's settings. `@SIZE` sets lossd's workspace, and `lossd-fp8` its backward mode."""
    name, _, workspace = contender.replace(
        "lossd-lean", f"lossd@{workload.lean_workspace}"
    ).partition("@")
    name, fp8, _ = name.partition("-fp8")

    def plain() -> Tensor:
        return workload.plain(rounded_logits)

    def in_setting(step: Step) -> Tensor:
        with contextlib.ExitStack() as stack:
            if workload.autocast:
                stack.enter_context(torch.autocast("cuda", torch.bfloat16))
            if fp8:
                stack.enter_context(find("lossd.torch.backward_mode")("fp8"))
            if workspace or (name == "lossd" and workload.kernels != "best"):
                execution = find("lossd.torch.execution")
                stack.enter_context(
                    execution(workspace=workspace or None, kernels=workload.kernels)
                )
            return step() if workload.loss_scale == 1 else workload.loss_scale * step()

    steps: list[Step] = workload.fused[name]() if name in workload.fused else []
    if name in ("eager", "compile"):
        steps = [plain if name == "eager" else torch.compile(plain, dynamic=False)]
    return [functools.partial(in_setting, step) for step in steps]


def fastest(workload: Workload, steps: Sequence[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    runs = [functools.partial(differentiate, step, workload.trained) for step in steps]
    times = medians(*runs, repeats=1)
    return steps[times.index(min(times))]


def measure_one(workload: Workload, step: Step, exact: Sequence[Tensor] | None) -> Row:
    run = functools.partial(differentiate, step, workload.trained)
    slow = min(milliseconds(run), milliseconds(run)) > 400
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = run()
    gradients = sum(tensor.nbytes for tensor in workload.trained)
    mebibytes = (torch.cuda.max_memory_allocated() - before - gradients) / 2**20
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
    exact = (
        exact_results(workload)
        if workload.products[0][0][..., 0].numel() <= LARGEST_CHECKED
        else None
    )
    rows = []
    for contender in contenders:
        row: Row = {"workload": name, "tokens": tokens, "contender": contender}
        gc.collect()
        torch.cuda.empty_cache()
        try:
            if steps := steps_of(workload, contender):
                rows.append(row | measure_one(workload, fastest(workload, steps), exact))
        except Exception as error:
            if contender.startswith("lossd"):
                raise
            rows.append(row | {"failure": f"{type(error).__name__}: {str(error)[:80]}"})
    return rows
