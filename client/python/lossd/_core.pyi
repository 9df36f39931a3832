import enum
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from torch import Tensor

# An input, whose memory the caller keeps alive during the call: (address, dtype as numbered in
# tensor.proto, shape, CUDA index or -1). For a named head: (handle, dtype to multiply in).
TensorView: TypeAlias = tuple[int, int, tuple[int, ...], int] | tuple[Head, int]
# A result: (its bytes as a uint8 tensor, or None if it is empty; dtype; shape).
OwnedTensor: TypeAlias = tuple[Tensor | None, int, list[int]]
# Where a call runs: (CUDA index or -1, stream, allocator). The allocator takes a size in bytes and
# returns (the tensor that owns the memory, its address), or None if it is out of memory.
DeviceContext: TypeAlias = tuple[int, int, Callable[[int], tuple[Tensor, int] | None] | None]
Message: TypeAlias = dict[str, Any]

version: str
means: list[str]  # the fields of `Means` in telemetry.proto
# The constants of engine/losses/ratios.h.
ratio_bounds: list[float]
largest_summand: float
outlier_ratio: float

class Interrupts(enum.Enum):
    NONE = 0  # only the interpreter's exit interrupts the call
    HANDLERS = 1  # it runs Python's signal handlers, as only the main thread may
    SIGINT = 2  # it watches for SIGINT itself, on another thread

# As in include/lossd/vocab_group.h. Memory is given by CUDA index or -1, address and size in bytes.
class VocabGroup(Protocol):
    rank: int
    size: int
    @property
    def all_gather_on_host(self) -> Callable[[bytes], bytearray]: ...
    def all_gather(self, device: int, own: int, gathered: int, size: int, /) -> None: ...
    def start_all_reduce(self, device: int, address: int, size: int, /) -> None: ...
    def join(self) -> None: ...

class Step:
    def needs(self) -> list[str]: ...
    def backward(
        self,
        inputs: Mapping[str, TensorView],
        upstream: Mapping[str, TensorView],
        device: DeviceContext,
        interrupts: Interrupts,
        /,
        group: VocabGroup | None = None,
    ) -> tuple[dict[str, OwnedTensor], Message]: ...

class Executor:
    def forward(
        self,
        loss: Message,
        execution: Message,
        modes: Mapping[str, Message],  # "sampling", "fp8", both or neither
        inputs: Mapping[str, TensorView],
        gradients: Mapping[str, int],
        device: DeviceContext,
        interrupts: Interrupts,
        /,
        group: VocabGroup | None = None,
    ) -> tuple[dict[str, OwnedTensor], Message, list[str], Step | None]: ...

# Gives every rank's bytes, in rank order.
AllGather: TypeAlias = Callable[[bytes], list[bytes]]

class SequenceGroup(Executor):
    def __init__(self, executor: Executor, rank: int, all_gather: AllGather, /) -> None: ...
    @staticmethod
    def abort(all_gather: AllGather, code: int, text: bytes, /) -> None: ...

class Head:
    missed: list[str]
    def info(self) -> Message: ...
    def pinned(self) -> Head: ...
    def holds(
        self, tensors: Mapping[str, TensorView], device: DeviceContext, interrupts: Interrupts, /
    ) -> bool: ...

class Client(Executor):
    def put_head(
        self,
        name: str,
        tensors: Mapping[str, TensorView],
        logit_scale: float,
        softcap: float | None,
        device: DeviceContext,
        interrupts: Interrupts,
        /,
    ) -> Head: ...
    def find_head(self, name: str, interrupts: Interrupts, /) -> Head: ...
    def list_heads(self, interrupts: Interrupts, /) -> list[Head]: ...
    def last_seen_id(self, name: str, /) -> str: ...
    def drop_head(self, name: str, interrupts: Interrupts, /) -> None: ...
    def report(self, training: Message, interrupts: Interrupts, /) -> None: ...
    def status(self, interrupts: Interrupts, /) -> Message: ...
    def replica(self) -> str: ...
    def transport(self, device: DeviceContext, interrupts: Interrupts, /) -> str: ...
    def traffic(self) -> tuple[int, int]: ...

class GradientSum:
    # With `collect` None, adds the gradient of `input` to the sum on the server. With a dtype, also
    # returns the whole sum in that dtype, as the gradient of `input`, and empties it.
    def backward(
        self,
        step: Step,
        input: str,
        collect: int | None,
        inputs: Mapping[str, TensorView],
        upstream: Mapping[str, TensorView],
        device: DeviceContext,
        interrupts: Interrupts,
        /,
    ) -> tuple[dict[str, OwnedTensor], Message]: ...
    def terms(self) -> int: ...
    def lost(self) -> bool: ...
    def discard(self) -> None: ...

def engine(workspace: int, /) -> Executor: ...  # 0: each step gets the default for its sizes
def end_other_threads_calls() -> None: ...  # at exit: they raise SystemExit, now and later
def connect(
    address: str,
    timeout: float,
    transport: str,
    connections: int,
    token: str,
    run: str,
    tls: tuple[str, str, str],  # the paths of the CA, the certificate and the key
    rank: int | None,
    device: DeviceContext,
    interrupts: Interrupts,
    /,
) -> Client: ...

# A barrier, which raises on all ranks if any brings an error: a gRPC code above 0.
def vote(group: VocabGroup, code: int, message: bytes, /) -> None: ...
def check(loss: Message, /) -> None: ...

# A call's outputs, each with its dtype and shape, and the inputs that its backward pass reads.
def outline(
    loss: Message, inputs: Mapping[str, TensorView], /
) -> tuple[dict[str, tuple[int, list[int]]], list[str]]: ...
def parse_size(field: str, text: str, /) -> int: ...
