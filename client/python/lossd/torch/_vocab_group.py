"""A head whose rows are sharded over a process group. See docs/tensor-parallel.md.

The core runs the step on this rank's rows, and calls back for its collectives.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lossd import _core, client
from lossd.errors import Error, InvalidArgumentError

_INVALID_ARGUMENT, _INTERNAL = 3, 13  # as in include/lossd/error.h

# Set within `submit`, whose threads would reach their collectives in no fixed order.
in_background = contextvars.ContextVar("in_background", default=False)


class _HostLink:
    """Gloo connections between a group's ranks, for the core's votes.

    A vote over NCCL would wait for all the work that is queued on the GPU. These meet through the
    group's own store, so ranks outside the group take no part, unlike in `dist.new_group`.
    """

    def __init__(self, group: Any) -> None:
        own = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore("lossd", own)  # type: ignore[attr-defined]
        timeout = group._get_backend(group._device_types[0]).options._timeout
        self._gloo: Any = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
        self._received, self._sent = bytearray(), bytearray()
        self._tensors: list[Tensor] = []  # views of those two
        self.rounds = 0

    def all_gather(self, own: bytes) -> bytearray:
        """Every rank's bytes, in rank order. The result lasts until the next call."""
        self.rounds += 1
        copies = own * self._gloo.size()
        if len(copies) != len(self._sent):
            self._resize(len(copies))
        self._sent[:] = copies
        # One hop, where Gloo's all-gather passes messages round a ring.
        self._gloo.alltoall_base(*self._tensors, [], []).wait()
        return self._received

    @torch.inference_mode(False)
    def _resize(self, size: int) -> None:
        self._received, self._sent = buffers = bytearray(size), bytearray(size)
        self._tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in buffers]


_links: weakref.WeakKeyDictionary[dist.ProcessGroup, _HostLink] = weakref.WeakKeyDictionary()


def size(group: object) -> int:
    """The number of ranks that share the head, which is 1 without a group."""
    if group is None:
        return 1
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(
            f"vocab_group: got {type(group).__name__}, want a torch.distributed.ProcessGroup that "
            "this rank is in, such as `mesh.get_group('tp')`"
        )
    return group.size()


def _link_of(group: dist.ProcessGroup) -> _HostLink:
    """The first call for a group waits for all its ranks."""
    size(group)
    if group not in _links:
        _links[group] = _HostLink(group)
    return _links[group]


def _view(index: int, address: int, size: int) -> Tensor:
    """`size` bytes of the core's memory on GPU `index`, or on the host, without a copy."""
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))


class Collectives:
    """The `VocabGroup` of include/lossd/vocab_group.h over a process group, for one call.

    Gloo writes on threads of its own, which may not change a tensor made in inference mode.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.all_gather_on_host = _link_of(group).all_gather
        self._sums: list[tuple[dist.Work, Tensor]] = []
        self.group, self.rank, self.size = group, group.rank(), group.size()

    @torch.inference_mode(False)
    def all_gather(self, device: int, own: int, gathered: int, size: int, /) -> None:
        output = _view(device, gathered, self.size * size)
        dist.all_gather_into_tensor(output, _view(device, own, size), self.group)

    @torch.inference_mode(False)
    def start_all_reduce(self, device: int, address: int, size: int, /) -> None:
        numbers = _view(device, address, size).view(torch.float32)
        self._sums.append((dist.all_reduce(numbers, group=self.group, async_op=True), numbers))

    def join(self) -> None:
        sums, self._sums = self._sums, []
        for work, _ in sums:
            work.wait()


@contextlib.contextmanager
def failing_together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Surrounds a pass. If it raises before the core has voted, the other ranks raise too.

    From its first vote on, the core sees to that itself. Blocks may be nested.
    """
    if group is None:
        yield
        return
    if in_background.get():
        raise InvalidArgumentError(
            "vocab_group: got one within `submit`, want a direct call, as all ranks must start "
            "their collectives in the same order"
        )
    link = _link_of(group)
    rounds = link.rounds
    try:
        yield
    except Exception as error:
        if link.rounds == rounds:
            text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            code = _INVALID_ARGUMENT if isinstance(error, ValueError | TypeError) else _INTERNAL
            with contextlib.suppress(Error):
                _core.vote(Collectives(group), code, text.encode(errors="replace"))
        raise


def is_dtensor(value: object) -> bool:
    """Without importing the class: if nobody has, it has no instances."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _is_sharded_over(tensor: Any, group: dist.ProcessGroup) -> bool:
    """Whether a DTensor's rows are split over this group, in its order, and over nothing else."""
    mesh, placements = tensor.device_mesh, tensor.placements
    split = [dim for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    by_rows = sys.modules["torch.distributed.tensor"].Shard(0)
    ranks = mesh.mesh.flatten().tolist()
    return ranks == dist.get_process_group_ranks(group) and (
        len(split) <= 1 and all(placements[dim] == by_rows for dim in split)
    )


def local_inputs(
    given: Mapping[str, object], sharded: Sequence[str], group: dist.ProcessGroup | None
) -> Mapping[str, object]:
    """The inputs, with each DTensor's local part in its place. `sharded` names the heads' parts."""
    if group is None:
        return given
    if client.remote():
        raise InvalidArgumentError(
            "vocab_group: got one with a server, want a call in this process; a server shards "
            "whole heads itself"
        )
    local = dict(given)
    for name, value in given.items():
        if isinstance(value, client.Head):
            raise InvalidArgumentError(
                f"{name}: got a named head, want this rank's rows for vocab_group"
            )
        if not is_dtensor(value):
            continue
        tensor: Any = value
        if name in sharded:
            fits, want = _is_sharded_over(tensor, group), "Shard(0) over vocab_group alone"
        else:
            fits, want = all(each.is_replicate() for each in tensor.placements), "a replicated one"
        if not fits:
            raise InvalidArgumentError(
                f"{name}: got a DTensor with {tensor.placements} on the ranks "
                f"{tensor.device_mesh.mesh.tolist()}, want {want}"
            )
        part = tensor.to_local()
        local[name] = part.wait() if hasattr(part, "trigger_wait") else part
    return local
