"""Forces and reports how steps are run, for tests and benchmarks."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from lossd import _core


@dataclasses.dataclass(frozen=True)
class Report:
    """What one forward or backward pass did. See `Report` in step.proto."""

    plan: str
    kernels: str
    rows: int
    chunks: int
    workspace_bytes: int
    stages: dict[str, float] | None = dataclasses.field(default=None, compare=False)
    sampling: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    bad_step: str = dataclasses.field(default="", compare=False)
    fp8: dict[str, Any] | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass
class Trace:
    """The reports of the steps that began inside an `execution` block."""

    overrides: dict[str, Any]
    forward: list[Report] = dataclasses.field(default_factory=list)
    backward: list[Report] = dataclasses.field(default_factory=list)


current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
# False where a trainer runs another model between the passes of a step in this process.
may_borrow = contextvars.ContextVar("may_borrow", default=True)


@contextlib.contextmanager
def execution(
    *,
    plan: str = "auto",
    kernels: str = "best",
    max_rows: int | None = None,
    max_columns: int | None = None,
    workspace: int | str | None = None,
    work_ahead: bool = True,
    borrow: bool = True,
) -> Iterator[Trace]:
    """Records the steps that begin in this block, and overrides the planner's choices for them.

    Args:
        plan: "auto", or one of those in docs/architecture.md, such as "keep" or "recompute".
        kernels: "best", "blas" or "fused".
        max_rows: the most rows in a chunk.
        max_columns: the most columns in a slice of the vocabulary.
        workspace: in bytes or as text such as "512MiB". It replaces the default, but cannot raise
            `LOSSD_WORKSPACE` or a server's limit.
        work_ahead: whether a server may go on with a gradient between the two passes.
        borrow: whether a step may hold more than its workspace between them, in the room of its
            gradients.
    """
    if isinstance(workspace, str):
        workspace = _core.parse_size("workspace", workspace)
    trace = Trace(
        {
            "plan": plan,
            "kernels": kernels,
            "max_rows": max_rows,
            "max_columns": max_columns,
            "workspace_bytes": workspace,
            "work_ahead": work_ahead,
            "borrow": None if borrow else False,
        }
    )
    token = current.set(trace)
    try:
        yield trace
    finally:
        current.reset(token)
