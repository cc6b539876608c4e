"""Tensors in unified memory, which the driver moves to the host when the GPU runs short."""

import functools
import math
import warnings
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

from ....plugins.cuda import driver
from .memory import OUT_OF_MEMORY, reclaiming

_ATTACH_GLOBAL = 1  # CUmemAttach_flags
_CONCURRENT_MANAGED_ACCESS = 89  # CUdevice_attribute
_HOST = -1  # CU_DEVICE_CPU

# Paging needs the driver but no kernels, so it works without a plugin.
_device = functools.cache(driver.Device)
_unfreed: list[tuple[driver.Device, c_uint64]] = []


def _free(device: driver.Device, address: c_uint64) -> None:
    _unfreed.append((device, address))
    # Freeing would spoil a graph capture, so what the collector finds during one goes with the next.
    while _unfreed and not torch.cuda.is_current_stream_capturing():
        device, address = _unfreed.pop()
        with device.current():
            # Unlike torch's allocator, the driver does not know which queued kernels still use the memory.
            driver.call("cuCtxSynchronize")
            driver.call("cuMemFree_v2", address)


class _Allocation:
    """Bytes that live as long as this object, which the storage of a tensor made from it keeps alive."""

    def __init__(self, size: int, device: driver.Device) -> None:
        address = c_uint64()
        if not device.attribute(_CONCURRENT_MANAGED_ACCESS):
            warnings.warn(
                "This system cannot move unified memory to the host on demand (Windows, WSL and Jetson cannot), so "
                "paging saves no GPU memory; use an optimizer that is not paged",
                stacklevel=1,
            )
        try:
            with device.current():
                reclaiming(driver.call, "cuMemAllocManaged", byref(address), c_size_t(size), _ATTACH_GLOBAL)
        except driver.DriverError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            # Callers that retry with a smaller batch look for this class and these words.
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} paged bytes") from error
        weakref.finalize(self, _free, device, address).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


def can_page(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def allocate(shape: Sequence[int], dtype: torch.dtype, index: int) -> Tensor:
    """An uninitialised tensor of GPU `index`, tagged `is_paged` and `page_deviceid`."""
    size = math.prod(shape) * dtype.itemsize
    with torch.cuda.device(index):
        # The driver refuses to allocate nothing.
        memory = torch.as_tensor(_Allocation(max(size, 1), _device(index)), device=torch.device("cuda", index))
    tensor = memory[:size].view(dtype).view(tuple(shape))
    vars(tensor).update(is_paged=True, page_deviceid=index)
    return tensor


def is_paged(tensor: Tensor) -> bool:
    return getattr(tensor, "is_paged", False)


def prefetch(tensors: Sequence[Tensor], index: int, to_cpu: bool = False) -> None:
    """Queue the move of paged tensors of GPU `index`, which is far quicker than faulting them in."""
    device = _device(index)
    # It is only a hint, which neither a graph nor Windows takes.
    if torch.cuda.is_current_stream_capturing() or not device.attribute(_CONCURRENT_MANAGED_ACCESS):
        return
    stream = c_void_p(torch.cuda.current_stream(index).cuda_stream)
    with device.current():
        for tensor in tensors:
            if size := tensor.nbytes:
                where = _HOST if to_cpu else index
                driver.call("cuMemPrefetchAsync", c_uint64(tensor.data_ptr()), c_size_t(size), where, stream)
