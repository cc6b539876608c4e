"""Three operations for callers that hold raw addresses instead of tensors, and answer for each buffer's length."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .._torch import devices
from ..formats.codebooks import BOOK_SIZE
from ..formats.scales import Scales
from ..formats.sizes import ceil_div
from ..formats.weight4 import Weight4
from .backend import Backend
from .cuda import pointers as cuda
from .cuda.backend import CudaBackend, serves
from .selection import backend_on

_HOST = torch.device("cpu")
_MOST_REPLAYS = 8192  # of about a kilobyte each


def _other_gpu() -> torch.device | None:
    """The current GPU of AMD or Intel, if torch has started to use one."""
    if torch.version.hip is not None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("xpu", torch.xpu.current_device()) if torch.xpu.is_initialized() else None


def _device_of(address: int) -> torch.device:
    """NVIDIA's driver knows all GPU memory, and torch has none before it has initialised CUDA.

    No other driver is asked. As in bitsandbytes' own libraries, every address is then on the current GPU.
    """
    if torch.version.cuda is not None and torch.cuda.is_initialized():
        index = cuda.gpu_of(address)
        return _HOST if index is None else torch.device("cuda", index)
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0:
        raise NotImplementedError(
            "This accelerator's pointers cannot be told from the host's; "
            "call dequantize_4bit, dequantize_blockwise or gemv_4bit with tensors instead"
        )
    return _other_gpu() or _HOST


def _view(device: torch.device, name: str, address: int, count: int, dtype: torch.dtype) -> Tensor:
    """A vector over memory that it does not own."""
    if not address or count <= 0 or address % dtype.itemsize:
        raise ValueError(f"{name} must point to {dtype} elements, but the call gives {count} at address {address:#x}")
    if _device_of(address) != device:
        raise RuntimeError(f"{name} is not on the same device as out; move them to one device with .to()")
    size = count * dtype.itemsize
    if device == _HOST:
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
    return (cuda.bytes_at if serves(device) else devices.bytes_at)(address, size, device).view(dtype)


def _on_stream(handle: int, device: torch.device) -> AbstractContextManager[object]:
    """The null handle is the default stream."""
    if device == _HOST:
        return nullcontext()
    if device.type == "xpu":  # the handle is the address of a SYCL queue
        is_current = handle in (0, torch.xpu.current_stream(device).sycl_queue)
        return nullcontext() if is_current else torch.xpu.stream(torch.xpu.get_stream_from_external(handle, device))
    return torch.cuda.stream(torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device))


_View = Callable[[str, int, int, torch.dtype], Tensor]


def _scales(view: _View, absmax: int, blocksize: int, count: int) -> Scales:
    return Scales(blocksize, view("absmax", absmax, ceil_div(count, blocksize), torch.float32))


def _dequantize_8bit(
    backend: Backend, view: _View, dtype: torch.dtype, blocksize: int, count: int,
    codebook: int, codes: int, absmax: int, out: int,
) -> None:  # fmt: skip
    result, values = view("out", out, count, dtype), view("code", codebook, BOOK_SIZE, torch.float32)
    stored = view("codes", codes, count, torch.uint8), _scales(view, absmax, blocksize, count)
    backend.dequantize_8bit(*stored, values, result)


def _dequantize_nf4(
    backend: Backend, view: _View, dtype: torch.dtype, blocksize: int, count: int, packed: int, absmax: int, out: int
) -> None:
    result = view("out", out, count, dtype)
    stored = view("packed", packed, ceil_div(count, 2), torch.uint8), _scales(view, absmax, blocksize, count)
    backend.dequantize_4bit(Weight4(*stored, (count,), "nf4"), result)


def _multiply(
    backend: Backend, view: _View, dtype: torch.dtype, blocksize: int, n: int, k: int,
    x: int, packed: int, absmax: int, codebook: int, out: int,
) -> None:  # fmt: skip
    result, vector = view("out", out, n, dtype), view("x", x, k, dtype)
    stored = view("packed", packed, ceil_div(n * k, 2), torch.uint8), _scales(view, absmax, blocksize, n * k)
    # An explicit codebook replaces the type's values, so any type will do.
    weight = Weight4(*stored, (n, k), "nf4", view("code", codebook, 16, torch.float32))
    result.copy_(backend.prepare_matmul4(vector, weight)(vector, weight, None, None))


_addresses_of = functools.lru_cache(64)(cuda.Addresses)


class Operation:
    """One of the three, in one dtype.

    A model makes hundreds of calls for each token. So a caller first tries `launches[sizes](*addresses, stream)`, which
    repeats what an earlier call has bound, and calls the operation if that is missing or returns None. Quicker still
    are the `replays` of whole calls, which the caller has had it `remember`.
    """

    def __init__(self, by_tensors: Callable[..., None], bind: Callable[..., cuda.Launch], dtype: torch.dtype) -> None:
        self._by_tensors, self._bind, self._dtype = by_tensors, functools.lru_cache(1024)(bind), dtype
        self.launches: dict[tuple[int, ...], cuda.Launch] = {}
        self.replays: dict[bytes, cuda.Replay] = {}

    def remember(self, call: bytes, record: cuda.Record) -> None:
        """`call` must determine the sizes, addresses and stream of the launch that returned `record`."""
        if len(self.replays) >= _MOST_REPLAYS:
            self.replays.clear()
        if replay := record():
            self.replays[call] = replay

    def __call__(self, sizes: tuple[int, ...], addresses: tuple[int, ...], stream: int) -> None:
        """`sizes` start with a valid block size. The result's address comes last, and decides the device."""
        backend = backend_on(device := _device_of(addresses[-1]))
        if isinstance(backend, CudaBackend) and min(sizes) > 0 and (binder := _addresses_of(backend)).admit(addresses):
            if len(self.launches) > 1024:
                self.launches.clear()
            launch = self.launches[sizes] = self._bind(binder, self._dtype, *sizes)
            if launch(*addresses, stream):
                return
        with _on_stream(stream, device):
            self._by_tensors(backend, functools.partial(_view, device), self._dtype, *sizes, *addresses)


# Sizes (blocksize, count); addresses (codebook, codes, absmax, out).
dequantize_8bit = functools.partial(Operation, _dequantize_8bit, cuda.Addresses.dequantize_8bit)
# Sizes (blocksize, count); addresses (packed, absmax, out).
dequantize_nf4 = functools.partial(Operation, _dequantize_nf4, cuda.Addresses.dequantize_nf4)
# out = W·x for a 4-bit W[n, k]. Sizes (blocksize, n, k); addresses (x, packed, absmax, codebook, out).
multiply = functools.partial(Operation, _multiply, cuda.Addresses.multiply)
