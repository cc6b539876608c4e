"""Turns raw addresses and stream handles back into torch's objects."""

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import addressof, c_int, c_uint64, c_void_p
from types import SimpleNamespace

import torch
from torch import Tensor

from bnb_core.backends.cuda.runtime.launcher import current_stream
from bnb_core.plugins.cuda import driver

# A device is a GPU's index, or this.
HOST = -1

# CUpointer_attribute and CUmemorytype
_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9
_DEVICE_MEMORY = 2
_ATTRIBUTES = (c_int * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL)


class _Answers(threading.local):
    """Where the driver writes the two attributes."""

    def __init__(self) -> None:
        kind, index = c_int(), c_int()
        self.parts = kind, index, (c_void_p * 2)(addressof(kind), addressof(index))


_answers = _Answers()


def _uses_another_accelerator() -> bool:
    return (
        (torch.version.hip is not None and torch.cuda.is_initialized())
        or torch.xpu.is_initialized()
        or (torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0)
    )


def device_of(address: int) -> int:
    """Where an address lies. The driver knows all GPU memory, and torch has none before it has initialised CUDA."""
    if torch.version.cuda is not None and torch.cuda.is_initialized():
        kind, index, results = _answers.parts
        kind.value = 0
        driver.call("cuPointerGetAttributes", 2, _ATTRIBUTES, results, c_uint64(address))
        return index.value if kind.value == _DEVICE_MEMORY else HOST
    if _uses_another_accelerator():
        raise NotImplementedError(
            "functional.lib cannot tell this accelerator's pointers from the host's; "
            "call dequantize_4bit, dequantize_blockwise or gemv_4bit with tensors instead"
        )
    return HOST


@functools.lru_cache(maxsize=1 << 15)
def view(name: str, address: int, count: int, dtype: torch.dtype, device: int) -> Tensor:
    """A vector over memory that it does not own. It stays right for any tensor that comes to lie there."""
    if not address or count <= 0 or address % dtype.itemsize:
        raise ValueError(f"{name} must point to {dtype} elements, but the call gives {count} at address {address:#x}")
    if device_of(address) != device:
        raise RuntimeError(f"{name} is not on the same device as out; move them to one device with .to()")
    size = count * dtype.itemsize
    with torch.inference_mode(False):
        if device == HOST:
            return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=torch.device("cuda", device)).view(dtype)


def run_on_stream(work: Callable[[], object], handle: int, device: int) -> None:
    """Run `work` with a stream as torch's current one. The null handle is the default stream."""
    if device == HOST or handle == current_stream(device):
        work()
        return
    with torch.cuda.stream(torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)):
        work()
