import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

# Address, dtype as numbered in tensor.proto, shape, CUDA index or -1. Or a head and a dtype.
Borrowed: TypeAlias = tuple[int, int, tuple[int, ...], int] | tuple[Head, int]
# Bytes as uint8 or None if there are none, dtype, shape.
Exported: TypeAlias = tuple[Tensor | None, int, list[int]]
# CUDA index or -1, stream, and a function from bytes to (owner, address) or None if out of memory.
Where: TypeAlias = tuple[int, int, Callable[[int], tuple[Tensor, int] | None] | None]
Message: TypeAlias = dict[str, Any]

version: str
default_workspace: int

class Interrupts(enum.Enum):
    NONE = 0
    HANDLERS = 1
    SIGINT = 2

class Step:
    def needs(self) -> list[str]: ...
    def backward(
        self,
        inputs: Mapping[str, Borrowed],
        upstream: Mapping[str, Borrowed],
        where: Where,
        interrupts: Interrupts,
        /,
    ) -> tuple[dict[str, Exported], Message]: ...

class Executor:
    def forward(
        self,
        loss: Message,
        execution: Message,
        sampling: Message,
        inputs: Mapping[str, Borrowed],
        gradients: Mapping[str, int],
        where: Where,
        interrupts: Interrupts,
        /,
    ) -> tuple[dict[str, Exported], Message, list[str], Step | None]: ...

class Head:
    missed: list[str]
    def info(self) -> Message: ...

class Client(Executor):
    def put_head(
        self,
        name: str,
        tensors: Mapping[str, Borrowed],
        logit_scale: float,
        softcap: float | None,
        where: Where,
        interrupts: Interrupts,
        /,
    ) -> Head: ...
    def find_head(self, name: str, interrupts: Interrupts, /) -> Head: ...
    def list_heads(self, interrupts: Interrupts, /) -> list[Head]: ...
    def drop_head(self, name: str, interrupts: Interrupts, /) -> None: ...
    def report(self, training: Message, interrupts: Interrupts, /) -> None: ...
    def status(self, interrupts: Interrupts, /) -> Message: ...
    def replica(self) -> str: ...
    def transport(self, where: Where, interrupts: Interrupts, /) -> str: ...
    def traffic(self) -> tuple[int, int]: ...

class GradientSum:
    # Collects in the given dtype, or adds if there is none.
    def backward(
        self,
        step: Step,
        input: str,
        collect: int | None,
        inputs: Mapping[str, Borrowed],
        upstream: Mapping[str, Borrowed],
        where: Where,
        interrupts: Interrupts,
        /,
    ) -> tuple[dict[str, Exported], Message]: ...
    def terms(self) -> int: ...
    def lost(self) -> bool: ...
    def discard(self) -> None: ...

def engine(workspace: int, /) -> Executor: ...
def connect(
    address: str,
    timeout: float,
    transport: str,
    connections: int,
    token: str,
    run: str,
    tls: tuple[str, str, str],  # the paths of the CA, the certificate and the key
    rank: int | None,
    where: Where,
    interrupts: Interrupts,
    /,
) -> Client: ...
def check(loss: Message, /) -> None: ...
def parse_size(field: str, text: str, /) -> int: ...
