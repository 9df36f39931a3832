import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

# Address, dtype as numbered in tensor.proto, shape, CUDA index or -1.
Borrowed: TypeAlias = tuple[int, int, tuple[int, ...], int]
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
        inputs: Mapping[str, Borrowed],
        gradients: Mapping[str, int],
        where: Where,
        interrupts: Interrupts,
        /,
    ) -> tuple[dict[str, Exported], Message, list[str], Step | None]: ...

def engine(workspace: int, /) -> Executor: ...
def connect(address: str, timeout: float, interrupts: Interrupts, /) -> Executor: ...
def status(address: str, /) -> Message: ...
def check(loss: Message, /) -> None: ...
def parse_size(field: str, text: str, /) -> int: ...
