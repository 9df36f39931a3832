"""What sharding costs, from one rank on one GPU. docs/sharding.md projects larger groups."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import lossd
import lossd.torch
import workloads
from measure import Row, differentiate
from offload import TOKENS, server

TURNS = 10  # The first warms up.


def grpo_step(vocab: int) -> Callable[[], object]:
    workload = workloads.grpo(TOKENS, vocab)
    return functools.partial(differentiate, workload.fused["lossd"]()[0], workload.trained)


def compute_ms(client: lossd.Client, step: Callable[[], object]) -> float:
    """The server's time for a step, without moving the trainer's tensors."""
    lossd.client._default = client  # Connecting anew would let the GPU cool between turns.
    with lossd.torch.execution(work_ahead=False) as trace:
        step()
    stages = [report.stages or {} for report in trace.forward + trace.backward]
    return 1e3 * sum(each["compute_seconds"] for each in stages)


def shards() -> list[Row]:
    """`grpo` through the sharded code, with all of the vocabulary and with parts of it."""
    steps = {ranks: grpo_step(workloads.VOCAB // ranks) for ranks in (1, 2, 4, 8)}
    with (
        server() as first,
        server("--world-size=1") as second,
        lossd.connect(first) as plain,
        lossd.connect(second) as sharded,
    ):
        compute_ms(sharded, steps[1])
        rows: list[Row] = sharded.status()["collectives"]
        for ranks, step in steps.items():
            turns = [(compute_ms(plain, steps[1]), compute_ms(sharded, step)) for _ in range(TURNS)]
            unsharded, ms = map(statistics.median, zip(*turns[1:], strict=True))
            rows.append(
                {
                    "share_of_vocabulary": 1 / ranks,
                    "ms": ms,
                    "unsharded_ms": unsharded,
                    "over_its_share": ms / (unsharded / ranks),
                }
            )
    return rows
