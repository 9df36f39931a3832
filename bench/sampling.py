"""The sampled backward pass beside the exact one, from peaked rows to flat ones."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import lossd
import lossd.torch
import measure
import workloads
from measure import Row
from offload import TOKENS, server
from workloads import Step

LEADS = (7.0, 5.5, 4.5, 3.0, 1.0)


def sampled(step: Step, plan: str = "auto") -> Step:
    def run() -> Tensor:
        with lossd.torch.backward_mode("sampled"), lossd.torch.execution(plan=plan):
            return step()

    return run


def passes(workload: workloads.Workload, step: Step) -> Callable[[], object]:
    return functools.partial(measure.differentiate, step, workload.trained)


def by_flatness() -> Iterator[Row]:
    """Forced, so that the rows beyond the break-even show it."""
    for lead in LEADS:
        x, w, ids = workloads.peaked_model(TOKENS, lead)
        workload = workloads.logprobs_of(x, w, ids)
        exact = workload.fused["lossd"]()[0]
        row = measure.measure_one(
            workload, sampled(exact, "sampled"), measure.exact_results(workload)
        )
        traded = lossd.torch.last_sampling()
        entropy = lossd.torch.logprobs(x.detach(), w.detach(), ids, outputs=("entropy",)).entropy
        assert traded is not None
        assert entropy is not None
        (exact_ms,) = measure.medians(passes(workload, exact), repeats=3)
        yield {"entropy": float(entropy.mean()), **vars(traded), **row, "exact_ms": exact_ms}


def flat_rows() -> Iterator[Row]:
    workload = workloads.logprobs(TOKENS)
    exact = workload.fused["lossd"]()[0]
    with warnings.catch_warnings(action="ignore", category=lossd.LossdWarning):
        ms, exact_ms = measure.medians(passes(workload, sampled(exact)), passes(workload, exact))
    yield {"flat_rows_ms": ms, "exact_ms": exact_ms, "ratio": ms / exact_ms}


def over_grpc() -> Iterator[Row]:
    workload = workloads.logprobs_of(*workloads.peaked_model(TOKENS, LEADS[1]))
    exact = workload.fused["lossd"]()[0]
    with server() as address, lossd.connect(address, transport="grpc") as client:
        for name, step in (("exact", exact), ("sampled", sampled(exact))):
            (ms,) = measure.medians(passes(workload, step), repeats=3)
            before = client.traffic[1]
            passes(workload, step)()
            yield {"grpc": name, "ms": ms, "returned_mib": (client.traffic[1] - before) / 2**20}


def sampling() -> list[Row]:
    torch.manual_seed(0)
    return [*by_flatness(), *flat_rows(), *over_grpc()]
