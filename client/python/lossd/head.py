"""The handle of a head that a server holds under a name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lossd import _core

if TYPE_CHECKING:
    import torch

    from lossd.client import Client


class Head:
    """Goes wherever a weight goes, and brings its own bias, logit scale and softcap.

    It is frozen, and holds no memory here. Each forward pass reads the latest version of its name;
    the attributes describe the version that there was when the handle was made.
    """

    requires_grad = False

    def __init__(self, client: Client, handle: _core.Head) -> None:
        info = handle.info()
        self.client = client
        self.name: str = info["name"]
        self.version: int = info["version"]
        self.shape: tuple[int, ...] = tuple(info["shape"])
        self.has_bias: bool = info["has_bias"]
        self.logit_scale: float = info["logit_scale"]
        self.softcap: float | None = info["softcap"]
        self.source: str | None = info["source"] or None  # the tensor that `--head` loaded
        self._dtype: str = info["dtype"]
        self._handle = handle

    @property
    def dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self._dtype)
        return dtype

    def __repr__(self) -> str:
        return (
            f"<lossd.Head {self.name!r} version {self.version}, {self._dtype} {list(self.shape)}>"
        )
