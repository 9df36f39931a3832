"""Connections to servers, and the choice of where losses run: on one, or in this process.

Connecting does not load PyTorch. Only the methods that take tensors import the modules that do.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lossd import _core
from lossd.errors import BadStepWarning, Error, InvalidArgumentError, LossdWarning

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = ["Client", "Head", "Traffic", "connect", "report"]

DEFAULT_ADDRESS = "127.0.0.1:50051"
_SETTINGS = ("token", "transport", "run", "tls_ca", "tls_cert", "tls_key")

Path = str | os.PathLike[str]

_default: Client | None = None

# By then Python has waited for every thread but the daemons.
atexit.register(_core.end_other_threads_calls)


def interrupts() -> _core.Interrupts:
    """How a call made from this thread notices Ctrl-C."""
    if threading.current_thread() is threading.main_thread():
        return _core.Interrupts.HANDLERS
    # A program with a handler of its own decides for itself what Ctrl-C ends.
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return _core.Interrupts.SIGINT if is_default else _core.Interrupts.NONE


def _setting(name: str, given: object = None) -> str:
    if given is None:
        return os.environ.get(f"LOSSD_{name.upper()}", "").strip()
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise InvalidArgumentError(f"{name}: got {type(given).__name__}, want text")
    return text


def _current_gpu(start: bool) -> int:
    """The index of PyTorch's current GPU, or -1. Initialises CUDA only if `start` is set.

    Initialising it before the trainer has chosen its device would take memory on GPU 0, and would
    leave processes that are forked later unable to use CUDA.
    """
    if not start and "torch" not in sys.modules:
        return -1
    import torch

    usable = torch.cuda.is_available() if start else torch.cuda.is_initialized()
    return torch.cuda.current_device() if usable else -1


def _address_list(address: object) -> str:
    parts = [address] if isinstance(address, str) else address
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        want = "HOST:PORT or unix:PATH, or a list of them"
        raise InvalidArgumentError(f"address: got {address!r}, want {want}")
    return ",".join(parts)


def _rank(given: object) -> int | None:
    """The rank that picks a replica. For None, the C++ client reads RANK from the environment."""
    if given is None:
        group = sys.modules.get("torch.distributed")
        joined = group is not None and group.is_available() and group.is_initialized()
        return int(group.get_rank()) if group is not None and joined else None
    if not isinstance(given, int) or not 0 <= given < 2**31:
        raise InvalidArgumentError(f"rank: got {given!r}, want an integer from 0")
    return given


class Traffic(NamedTuple):
    """Bytes of tensors, over any transport."""

    sent: int
    received: int


class Head:
    """The handle of a head that a server holds under a name. Any loss takes it as a weight.

    It brings its own bias, logit scale and softcap, is frozen, and holds no memory in this process.
    Each forward pass reads the latest version of its name, and warns if that has other content than
    before. The attributes describe the content that the handle last read, or was made for.
    """

    requires_grad = False

    def __init__(self, client: Client, handle: _core.Head) -> None:
        self.client = client
        self._is_pinned = False
        self._describe(handle)

    def _describe(self, handle: _core.Head) -> None:
        info = handle.info()
        self.name: str = info["name"]
        self.version: int = info["version"]
        self.shape: tuple[int, ...] = tuple(info["shape"])
        self.has_bias: bool = info["has_bias"]
        self.logit_scale: float = info["logit_scale"]
        self.softcap: float | None = info["softcap"]
        self.source: str | None = info["source"] or None  # the tensor that `--head` loaded
        self._dtype: str = info["dtype"]
        self._id: str = info["id"]
        self._handle = handle

    def pinned(self) -> Head:
        """A handle to this version alone. Calls raise once it has been replaced or dropped."""
        head = Head(self.client, self._handle.pinned())
        head._is_pinned = True
        return head

    def _follow(self) -> None:
        """After a forward pass: warns and describes the new version, if the pass read one."""
        stub = self.client._stub
        if self._is_pinned or (read := stub.last_seen_id(self.name)) in ("", self._id):
            return
        before, self._id = self.version, read
        # The pass has succeeded, even if the head has been dropped since.
        with contextlib.suppress(Error):
            self._describe(stub.find_head(self.name, interrupts()))
        message = (
            f"head {self.name!r} has been replaced: this handle was of version {before}, and now "
            f"reads the other content of version {self.version}. `head.pinned()` raises instead"
        )
        warnings.warn(message, LossdWarning, stacklevel=2)

    def __deepcopy__(self, memo: object) -> Head:
        """The copy of a model that has a handle shares its client."""
        return copy.copy(self)

    @property
    def dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self._dtype)
        return dtype

    def __repr__(self) -> str:
        version = f"{'pinned to ' if self._is_pinned else ''}version {self.version}"
        return f"<lossd.Head {self.name!r} {version}, {self._dtype} {list(self.shape)}>"


class Client:
    """A connection to a server. Make one with `lossd.connect`, which describes the arguments."""

    def __init__(
        self,
        address: str | Sequence[str],
        timeout: float = 600.0,
        *,
        token: str | None = None,
        transport: str | None = None,
        run: str | None = None,
        tls_ca: Path | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        connections: int = 8,
        rank: int | None = None,
    ) -> None:
        if not timeout > 0:
            raise InvalidArgumentError(f"timeout: got {timeout}, want seconds above 0")
        self.address = _address_list(address)
        transport = _setting("transport", transport) or "auto"
        self._device = _current_gpu(start=transport == "cuda_ipc")  # of the latest call
        self._on_close: Callable[[_core.Client], None] | None = None
        self._connected: _core.Client | None = _core.connect(
            self.address,
            timeout,
            transport,
            connections,
            _setting("token", token),
            _setting("run", run),
            (
                _setting("tls_ca", tls_ca),
                _setting("tls_cert", tls_cert),
                _setting("tls_key", tls_key),
            ),
            _rank(rank),
            (self._device, 0, None),
            interrupts(),
        )

    @property
    def _stub(self) -> _core.Client:
        if self._connected is None:
            raise InvalidArgumentError(
                f"client: got a closed one of {self.address}, want an open one"
            )
        return self._connected

    @property
    def replica(self) -> str:
        """The one of its addresses that the client is using."""
        return self._stub.replica()

    @property
    def transport(self) -> str:
        """How tensors on the device of the latest call travel: "cuda_ipc", "shm" or "grpc"."""
        return self._stub.transport((self._device, 0, None), interrupts())

    @property
    def traffic(self) -> Traffic:
        """Since the client connected."""
        return Traffic(*self._stub.traffic())

    def status(self) -> dict[str, Any]:
        """The fields of `StatusResponse` in service.proto."""
        return self._stub.status(interrupts())

    def put_head(
        self,
        name: str,
        weight: Tensor,
        bias: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
    ) -> Head:
        """Copies a head to each replica, where it stays until it is dropped or replaced."""
        from lossd import _tensors

        tensors = {"weight": _tensors.contiguous(_tensors.check("weight", weight))}
        if bias is not None:
            tensors["bias"] = _tensors.contiguous(_tensors.check("bias", bias).to(weight.device))
        handle = self._stub.put_head(
            _setting("name", name),
            _tensors.views(tensors),
            logit_scale,
            softcap,
            _tensors.device_context(weight.device),
            interrupts(),
        )
        if handle.missed:
            message = f"put_head: {name!r} did not reach {', '.join(handle.missed)}"
            warnings.warn(f"{message}, whose clients will not see it", LossdWarning, stacklevel=2)
        return Head(self, handle)

    def head(self, name: str) -> Head:
        """The head that was put or loaded under this name."""
        return Head(self, self._stub.find_head(_setting("name", name), interrupts()))

    def heads(self) -> list[Head]:
        """All the named heads that this client can use."""
        return [Head(self, handle) for handle in self._stub.list_heads(interrupts())]

    def drop_head(self, name: str | Head) -> None:
        """Frees a named head. Steps that wait for their backward pass keep it until then."""
        text = name.name if isinstance(name, Head) else _setting("name", name)
        self._stub.drop_head(text, interrupts())

    def accumulate(self, weight: Tensor) -> contextlib.AbstractContextManager[None]:
        """Keeps the head's gradient on the server for the micro-batches in the block.

        Wrap the same ones as DDP's `no_sync`. The first backward pass after the block returns the
        whole sum, its own gradient included. The block applies to all threads.
        """
        from lossd import _gradient_sums

        self._on_close = _gradient_sums.discard_all
        return _gradient_sums.accumulate(self._stub, weight)

    def close(self) -> None:
        """Stops being the default. Steps that still wait for their backward pass can finish."""
        connected, self._connected = self._connected, None
        if connected is not None and self._on_close is not None:
            self._on_close(connected)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        # An error from closing must not hide the exception that ended the block.
        with contextlib.suppress(*([Error] if kind else [])):
            self.close()

    def __repr__(self) -> str:
        return f"<lossd.Client {self.address}{'' if self._connected else ', closed'}>"


def connect(
    address: str | Sequence[str] | None = None,
    *,
    timeout: float = 600.0,
    token: str | None = None,
    transport: str | None = None,
    run: str | None = None,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    connections: int = 8,
    rank: int | None = None,
) -> Client:
    """Connects to a server, which computes this process's losses from now on.

    An argument that is None comes from the environment: LOSSD_ADDRESS, LOSSD_TOKEN and so on.

    Args:
        address: HOST:PORT or unix:PATH. By default 127.0.0.1:50051. Several, in a list or with
            commas between them, are replicas: the client uses one, until that fails or shuts down.
        timeout: the limit of each forward or backward pass, in seconds.
        token: one of the server's `--token-file`.
        transport: "auto", or "cuda_ipc", "shm" or "grpc", which must then work.
        run: the label of this trainer's metrics.
        tls_ca: turns TLS on. The PEM file of whoever signed the server's certificate.
        tls_cert: with `tls_key`, the client's own, for a server that wants one.
        connections: the most that one large transfer uses over gRPC.
        rank: ranks take the replicas in turn. By default that of torch.distributed, or RANK.
    """
    global _default
    if address is None or address == "":
        address = _setting("address") or DEFAULT_ADDRESS
    _default = Client(
        address,
        timeout,
        token=token,
        transport=transport,
        run=run,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
        connections=connections,
        rank=rank,
    )
    return _default


@functools.lru_cache(maxsize=1)
def _from_environment(address: str, *settings: str) -> Client:
    return Client(address)


@functools.lru_cache(maxsize=1)
def _engine(workspace: str, pid: int) -> _core.Executor:
    """A forked child gets its own, as the parent's may have been in another thread's call."""
    size = _core.parse_size("LOSSD_WORKSPACE", workspace) if workspace else 0
    return _core.engine(size)


def remote() -> bool:
    """Whether losses go to a server."""
    return (_default is not None and _default._connected is not None) or bool(_setting("address"))


def _current_client() -> Client:
    """The last client that connected if it is open, else that of LOSSD_ADDRESS."""
    if _default is not None and _default._connected is not None:
        return _default
    return _from_environment(_setting("address"), *map(_setting, _SETTINGS))


def executor(device: int = -1, client: Client | None = None) -> _core.Executor:
    """What runs a call on GPU `device`: `client`, else the current one, else the local engine."""
    if client is None and not remote():
        return _engine(_setting("workspace"), os.getpid())
    client = client or _current_client()
    client._device = device
    return client._stub


def report(
    *,
    tokens: int | Tensor | None = None,
    examples: int | None = None,
    **means: float | Tensor | None,
) -> None:
    """Adds a step that the trainer computed itself to the server's training metrics.

    These keywords are averages over the step's live `tokens`, or over its `examples` if it has
    pairs: loss, kl, entropy, clip_ratio, clip_ratio_low, clip_ratio_high, margin, accuracy and
    sampler_mismatch. Any other, such as reward or grad_norm, is one of the trainer's own values, of
    which a run may have 32. Those need no `tokens`, and without them no step is counted.

    In process it does nothing. A server that cannot be reached gives a warning, not an error.
    """
    if remote():
        report_step(tokens, examples, means, {})


def report_step(
    tokens: object, examples: int | None, given: Mapping[str, object], fields: Mapping[str, object]
) -> None:
    """`report`, with more `fields` of the message `Training` in telemetry.proto."""
    values = {name: _number(name, value) for name, value in given.items() if value is not None}
    means = {name: values.pop(name) for name in _core.means if name in values}
    if means and tokens is None:
        raise InvalidArgumentError(f"tokens: got None, want the count that {min(means)} is over")
    count = None if tokens is None else round(_number("tokens", tokens))
    training = {"tokens": count, "examples": examples, "means": means, "values": values, **fields}
    try:
        _current_client()._stub.report(training, interrupts())
    except InvalidArgumentError:
        raise
    except Error as error:
        warnings.warn(f"lossd.report was lost: {error.code}", LossdWarning, stacklevel=2)


def warn_of_bad_step(summary: str) -> None:
    """Says in process what a server would log. The empty summary is a healthy step's."""
    if summary:
        rank = _rank(None)
        where = f"rank {os.environ.get('RANK', 0) if rank is None else rank}"
        warnings.warn(f"bad step on {where}: {summary}", BadStepWarning, stacklevel=2)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgumentError(f"{name}: got {value!r:.80}, want one number") from None
