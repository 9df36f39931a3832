"""Measurements that are not a large step: given matrices, short calls and the CPU."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import lossd.torch
from measure import Row, differentiate, floor_of, medians, milliseconds
from workloads import VOCAB, ce, randn


def gpu_milliseconds(function: Callable[[], object]) -> float:
    """The time for which the GPU is busy, whatever the host adds around it."""
    repeats = 10
    function()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        for _ in range(repeats):
            milliseconds(function)
    events = [each for each in recording.events() or [] if each.device_type.name == "CUDA"]
    return float(sum(each.device_time for each in events)) / repeats / 1e3


def matrices() -> list[Row]:
    """Value and gradient of each loss on [4096, V] bf16, beside a copy of as many bytes."""
    log_q, log_p = (randn(4096, VOCAB, std=3).log_softmax(-1) for _ in range(2))
    cases: list[tuple[torch.nn.Module, Tensor, Tensor]] = [
        (lossd.torch.CrossEntropyLoss(), log_q, torch.randint(VOCAB, (len(log_q),)).cuda()),
        (lossd.torch.KLDIVLoss(), log_q, log_p.exp()),
        (lossd.torch.JSD(), log_q, log_p),
        (lossd.torch.TVDLoss(), log_q.exp(), log_p.exp()),
    ]
    rows = []
    for loss, first, second in cases:
        first = first.detach().requires_grad_()
        run = functools.partial(differentiate, functools.partial(loss, first, second), [first])
        source = torch.ones(
            (2 * first.nbytes + second.nbytes) // 2, dtype=torch.uint8, device="cuda"
        )
        copy = functools.partial(torch.empty_like(source).copy_, source)
        gpu_ms, copy_ms = gpu_milliseconds(run), gpu_milliseconds(copy)
        rows.append(
            {
                "loss": type(loss).__name__,
                "gpu_ms": gpu_ms,
                "copy_ms": copy_ms,
                "share_of_copy_speed": copy_ms / gpu_ms,
                "wall_ms": medians(run)[0],
            }
        )
    return rows


def short_calls() -> list[Row]:
    """Cross-entropy on 64 tokens, then on a new number of tokens every call."""
    workload = ce(64)
    run = functools.partial(differentiate, workload.fused["lossd"]()[0], workload.trained)
    ms, floor = medians(run, floor_of(workload), repeats=200)
    x, w = workload.products[0]
    ids = torch.randint(VOCAB, (len(x),)).cuda()
    score = functools.partial(lossd.torch.logprobs, x.detach(), w.detach(), ids)
    score_ms, product = medians(
        score, functools.partial(torch.mm, x.detach(), w.detach().T), repeats=200
    )

    extra, floor_extra = [], []
    loss = lossd.torch.FusedLinearCrossEntropyLoss()
    for tokens in range(3000, 900, -23):
        x, ids = randn(tokens, 4096).requires_grad_(), torch.randint(VOCAB, (tokens,)).cuda()
        run = functools.partial(differentiate, functools.partial(loss, w, x, ids), [x, w])
        extra.append(milliseconds(run) - milliseconds(run))
        products = floor_of(
            dataclasses.replace(workload, products=[(x, w)], rows_with_gradient=tokens)
        )
        floor_extra.append(milliseconds(products) - milliseconds(products))
    return [
        {"case": "64 tokens, cross-entropy", "ms": ms, "floor_ms": floor},
        {"case": "64 tokens, scoring", "ms": score_ms, "floor_ms": product},
        {
            "case": "a new shape, over a repeat",
            "median_ms": statistics.median(extra),
            "worst_ms": max(extra[1:]),
            "floor_median_ms": statistics.median(floor_extra),
        },
    ]


def cpu() -> list[Row]:
    """Cross-entropy in float32 at GPT-2's sizes, on PyTorch's number of threads."""
    x = torch.randn(1024, 768, requires_grad=True)
    w = (torch.randn(50_257, 768) / 9).requires_grad_()
    ids = torch.randint(len(w), (len(x),))
    loss = lossd.torch.FusedLinearCrossEntropyLoss()
    ms, eager = medians(
        lambda: differentiate(lambda: loss(w, x, ids), [x, w]),
        lambda: differentiate(lambda: torch.nn.functional.cross_entropy(x @ w.T, ids), [x, w]),
        repeats=3,
    )
    return [{"threads": torch.get_num_threads(), "ms": ms, "eager_ms": eager}]
