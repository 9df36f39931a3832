"""PyTorch tensors to and from the C++ core."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch._C import _functorch

from lossd import _core
from lossd.errors import InvalidArgumentError

COMPUTE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# In the order of DType in tensor.proto, which counts from 1.
_DTYPES = (
    *COMPUTE_DTYPES,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES, 1)}


def dtype_of(number: int) -> torch.dtype:
    return _DTYPES[number - 1]


def has_storage(tensor: Tensor) -> bool:
    """False after FSDP has freed a parameter's storage, which leaves its shape as it was."""
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


def version(tensor: Tensor) -> int:
    """The count of in-place changes that autograd keeps. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def check(name: str, value: object) -> Tensor:
    """Refuses anything whose elements the core could not simply read."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, Tensor):
        return value  # It has no memory yet, and is checked when the call runs.
    if isinstance(value, torch.nn.Module):
        got = f"the module {type(value).__name__}"
        want = "its weight, or lossd.torch.Adapted for one with LoRA, which `.weight` leaves out"
    elif not isinstance(value, Tensor):
        got, want = type(value).__name__, "a tensor"
    elif _functorch.is_functorch_wrapped_tensor(value) or _functorch.is_legacy_batchedtensor(value):
        got = "a tensor of a torch.func transform, or one batched by vmap or `is_grads_batched`"
        want = "a plain one; use backward() or torch.autograd.grad, for one gradient at a time"
    elif type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        got = f"a {type(value).__name__}"
        want = (
            "a plain tensor; dequantise a quantised one, gather one that FSDP has sharded, and "
            "pass vocab_group with a tensor-parallel one"
        )
    elif not (value.is_cuda or value.is_cpu) or value.layout != torch.strided or value.is_nested:
        got, want = f"a {value.layout} tensor on {value.device}", "a dense one on a CPU or CUDA GPU"
    elif value.dtype not in DTYPE_NUMBERS:
        got, want = str(value.dtype), "a 16-bit or wider float, an integer or bool"
    elif not has_storage(value):
        got, want = "a tensor whose memory was freed", "one that FSDP or ZeRO-3 has gathered"
    else:
        return value
    raise InvalidArgumentError(f"{name}: got {got}, want {want}")


def materialise(name: str, gradient: Tensor) -> Tensor:
    """Autograd may hand over a gradient that is sparse, symbolically zero or still in flight."""
    if hasattr(gradient, "trigger_wait"):  # an AsyncCollectiveTensor
        gradient = gradient.trigger_wait()
    if gradient._is_zerotensor():
        gradient = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return check(name, gradient if gradient.layout == torch.strided else gradient.to_dense())


def contiguous(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor itself if it is contiguous and of that type, else a copy that is."""
    if dtype is not None and dtype != tensor.dtype:
        tensor = tensor.detach().to(dtype, memory_format=torch.contiguous_format)
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_neg().contiguous()


def views(tensors: Mapping[str, Tensor]) -> dict[str, _core.TensorView]:
    """Describes contiguous tensors to the core, by address. The caller must keep them alive."""
    return {
        name: (tensor.data_ptr(), DTYPE_NUMBERS[tensor.dtype], tensor.shape, tensor.get_device())
        for name, tensor in tensors.items()
    }


def from_core(result: _core.OwnedTensor, device: torch.device) -> Tensor:
    """Gives a result's bytes their dtype and shape, without a copy if they are on `device`."""
    memory, number, shape = result
    if memory is None:
        return torch.empty(shape, dtype=_DTYPES[number - 1], device=device)
    # Autograd forbids in-place changes, such as `loss /= n`, to a view that a Function returns.
    return memory.view(_DTYPES[number - 1]).view(shape).detach().to(device)


def device_context(device: torch.device) -> _core.DeviceContext:
    """Work goes onto PyTorch's current stream, with memory from PyTorch's allocator."""
    if device.type == "cpu":
        return -1, 0, None

    def allocate(size: int) -> tuple[Tensor, int] | None:
        try:
            memory = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            return None
        return memory, memory.data_ptr()

    return device.index, torch._C._cuda_getCurrentRawStream(device.index), allocate
