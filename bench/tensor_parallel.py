"""One rank's work under `vocab_group`, on one GPU. See docs/tensor-parallel.md.

The group has one rank, so every vote and collective is made, but has nobody to send to.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import lossd.torch
import workloads
from measure import Row, differentiate, floor_of, measure_one, medians

RANKS = 8
TOKENS = 16_384
WIDTH = 4096
REPEATS = 21  # A step is short, and the host's share of it varies.


class VocabParallelCrossEntropy(torch.autograd.Function):
    """The usual way: a float32 copy of the logits, which becomes their gradient in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor) -> Tensor:
        probs = logits.float()
        top = probs.amax(-1, keepdim=True)
        dist.all_reduce(top, dist.ReduceOp.MAX)
        target = probs.sub_(top).gather(-1, ids[:, None])
        total = probs.exp_().sum(-1, keepdim=True)
        dist.all_reduce(target)
        dist.all_reduce(total)
        ctx.save_for_backward(probs.div_(total), ids)
        ctx.dtype = logits.dtype
        return (total.log() - target).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        probs, ids = ctx.saved_tensors
        probs[torch.arange(len(ids), device=ids.device), ids] -= 1
        return probs.mul_(upstream[:, None]).to(ctx.dtype), None


def steps_of(x: Tensor, w: Tensor, ids: Tensor) -> dict[str, workloads.Step]:
    """A clipped objective of the log-probabilities. lossd also gives the entropy."""
    old = workloads.behaviour_logps(x, w, ids)
    advantages = workloads.randn(*ids.shape).float()

    def fused(workspace: str | None = None) -> Tensor:
        with lossd.torch.execution(workspace=workspace):
            wanted = ("logp", "entropy")
            out = lossd.torch.logprobs(x, w, ids, outputs=wanted, vocab_group=dist.group.WORLD)
        assert out.logp is not None
        return workloads.clipped_objective(out.logp, old, advantages).mean()

    def through_logits() -> Tensor:
        hidden = x.flatten(0, -2)
        hidden.register_hook(dist.all_reduce)
        logp = -VocabParallelCrossEntropy.apply(hidden @ w.T, ids.flatten())
        return workloads.clipped_objective(logp.view(ids.shape), old, advantages).mean()

    return {
        "lossd": fused,
        "lossd@1GiB": functools.partial(fused, "1GiB"),
        "logits": through_logits,
    }


def tensor_parallel() -> list[Row]:
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    torch.manual_seed(0)
    x, w, ids = workloads.model(TOKENS, WIDTH, workloads.VOCAB // RANKS)
    workload = workloads.logprobs_of(x, w, ids)
    workload.rows_with_gradient = ids.numel()
    rows = []
    for contender, step in steps_of(x, w, ids).items():
        row = {"workload": f"1/{RANKS} of V", "tokens": TOKENS, "contender": contender}
        row |= measure_one(workload, step, None)
        run = functools.partial(differentiate, step, workload.trained)
        row["ms"], row["floor_ms"] = medians(run, floor_of(workload), repeats=REPEATS)
        rows.append(row)
    dist.destroy_process_group()
    return rows
