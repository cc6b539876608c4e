"""Launches one kernel on torch's current stream, in as little host time as Python allows."""

import ctypes
import struct
import threading
from collections.abc import Callable
from ctypes import c_void_p

import torch

from ..plugins.table import Kernel
from . import driver

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count. The kernel's
# arguments follow it in the same buffer, so that one call packs both.
_CONFIG = "@7IQQI0Q"
# A CUlaunchAttribute that sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
_EARLY_START_ADDRESS = ctypes.addressof(_EARLY_START)

_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


class _ThreadBuffer(threading.local):
    """Launch configuration and arguments, and where each argument lies. The driver copies them at the launch."""

    def __init__(self, size: int, offsets: list[int]) -> None:
        buffer = (ctypes.c_uint64 * -(-size // 8))()
        self.parts = buffer, (c_void_p * len(offsets))(*(ctypes.addressof(buffer) + offset for offset in offsets))


def _launch_without_attributes(config: ctypes.Array[ctypes.c_uint64], function: c_void_p, *arguments: object) -> int:
    """`cuLaunchKernelEx` for drivers before CUDA 11.8, which lack it."""
    *geometry, stream, _, _ = struct.unpack_from(_CONFIG, config)
    return int(driver.library().cuLaunchKernel(function, *geometry, c_void_p(stream), *arguments))


class Launcher:
    """A loaded kernel of one device."""

    def __init__(self, kernel: Kernel, function: c_void_p, device: driver.Device, index: int) -> None:
        codes, offsets = _CONFIG, []
        for param in kernel.params:
            codes += param.struct_code
            offsets.append(struct.calcsize(codes) - struct.calcsize(param.struct_code))
        layout = struct.Struct(codes)
        self._name = kernel.name
        self._function = function
        self._device = device
        self._index = index
        self._pack = layout.pack_into
        self._buffer = _ThreadBuffer(layout.size, offsets)
        self._launch: Callable[..., int] = getattr(driver.library(), "cuLaunchKernelEx", _launch_without_attributes)

    def __call__(
        self, grid: tuple[int, int, int], threads: int, shared_bytes: int, *args: float | bytes, early: bool = False
    ) -> None:
        """Launch with `args` in the table's order: pointers as integers (0 for none), arrays as bytes.

        `early` lets the kernel start before the stream's previous kernel has ended. It needs
        `Gpu.starts_early`, and a kernel that calls `wait_for_previous_kernel`.
        """
        buffer, arguments = self._buffer.parts
        index = self._index
        stream = current_stream(index)
        self._pack(buffer, 0, *grid, threads, 1, 1, shared_bytes, stream, _EARLY_START_ADDRESS, early, *args)
        if _current_device() == index:
            if not self._launch(buffer, self._function, arguments, None):
                return
            # Nothing was launched. The usual cause is a thread that has no context yet.
            self._device.adopt_thread()
        with self._device.current():
            status = self._launch(buffer, self._function, arguments, None)
        if status:
            raise driver.DriverError(f"Launching {self._name}", status)
