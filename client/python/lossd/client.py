"""Chooses where losses are computed: on a server, or in this process."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from lossd import _core
from lossd.errors import InvalidArgumentError

DEFAULT_ADDRESS = "127.0.0.1:50051"

_default: Client | None = None


def interrupts() -> _core.Interrupts:
    """How a call made from this thread notices Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    return _core.Interrupts.HANDLERS if is_main else _core.Interrupts.NONE


class Client:
    """A connection to a server. Make one with `lossd.connect`."""

    def __init__(self, address: str, timeout: float = 600.0) -> None:
        if not isinstance(address, str):
            raise InvalidArgumentError(f"address: got {address!r}, want HOST:PORT or unix:PATH")
        if not timeout > 0:
            raise InvalidArgumentError(f"timeout: got {timeout}, want seconds above 0")
        self.address = address
        self._executor: _core.Executor | None = _core.connect(address, timeout, interrupts())

    def status(self) -> dict[str, Any]:
        """The fields of `StatusResponse` in service.proto."""
        return _core.status(self.address)

    def close(self) -> None:
        """Stops being the default. Steps that still wait for their backward pass can finish."""
        self._executor = None

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<lossd.Client {self.address}{'' if self._executor else ', closed'}>"


def connect(address: str | None = None, *, timeout: float = 600.0) -> Client:
    """Connects to a server, which computes this process's losses from now on.

    `address` is HOST:PORT or unix:PATH, and defaults to LOSSD_ADDRESS, then to 127.0.0.1:50051.
    `timeout` limits each forward or backward pass, in seconds.
    """
    global _default
    _default = Client(address or os.environ.get("LOSSD_ADDRESS") or DEFAULT_ADDRESS, timeout)
    return _default


@functools.lru_cache(maxsize=1)
def _from_environment(address: str, workspace: str) -> _core.Executor:
    if address:
        return _core.connect(address, 600.0, interrupts())
    size = _core.parse_size("LOSSD_WORKSPACE", workspace) if workspace else _core.default_workspace
    return _core.engine(size)


def executor() -> _core.Executor:
    """The last client that connected if it is open, else LOSSD_ADDRESS, else this process."""
    if _default is not None and _default._executor is not None:
        return _default._executor
    return _from_environment(
        os.environ.get("LOSSD_ADDRESS", ""), os.environ.get("LOSSD_WORKSPACE", "")
    )
