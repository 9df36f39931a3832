"""Carries the core's exchange between the ranks of a `sequence_group` over torch.distributed."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from lossd import _core, errors


def size(group: object) -> int:
    """The number of ranks that share the sequences, which is 1 without a group."""
    if group is None:
        return 1
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise errors.InvalidArgumentError(
            f"sequence_group: got {type(group).__name__}, want a torch.distributed process group "
            "that this rank belongs to"
        )
    return group.size()


class Exchange:
    """The one all-gather of a call. Every rank takes part in it, even if its call has failed."""

    def __init__(self, group: dist.ProcessGroup, hidden: object) -> None:
        self._group = group
        # NCCL gathers on the current GPU, which the index -1 leaves as it is.
        self._gpu = hidden.get_device() if isinstance(hidden, Tensor) and hidden.is_cuda else -1
        self._begun = False

    def around(self, executor: _core.Executor) -> _core.Executor:
        return _core.SequenceGroup(executor, self._group.rank(), self._all_gather)

    def abort(self, error: Exception) -> None:
        """Has the other ranks raise too, unless the core has seen to that."""
        if self._begun:
            return
        text = str(error) if isinstance(error, errors.Error) else f"{type(error).__name__}: {error}"
        _core.SequenceGroup.abort(
            self._all_gather, errors.number_of(error), text.encode(errors="backslashreplace")
        )

    def _all_gather(self, share: bytes) -> list[bytes]:
        self._begun = True
        shares = [b""] * self._group.size()
        # Gloo fills its buffers on a thread of its own, which may not write to inference tensors.
        with torch.inference_mode(False), torch.cuda.device(self._gpu):
            dist.all_gather_object(shares, share, self._group)
        return shares


_current: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar("exchange", default=None)


def around(executor: _core.Executor) -> _core.Executor:
    """What runs the current call: `executor`, in the group of the enclosing `exchange` if any."""
    own = _current.get()
    return executor if own is None else own.around(executor)


@contextlib.contextmanager
def exchange(group: dist.ProcessGroup | None, hidden: object) -> Iterator[None]:
    """Surrounds one call, so that an error anywhere in it is raised on all ranks."""
    if size(group) == 1:
        yield
        return
    assert group is not None
    own = Exchange(group, hidden)
    token = _current.set(own)
    try:
        yield
    except Exception as error:
        own.abort(error)
        raise
    finally:
        _current.reset(token)
