"""Launches one kernel on torch's current stream, in as little host time as Python allows."""

import ctypes
import struct
import threading
from collections.abc import Callable
from ctypes import c_void_p
from types import EllipsisType

import torch

from ...._torch.private import current_device
from ...._torch.private import current_stream as current_stream
from ....formats.sizes import ceil_div
from ....plugins.cuda import driver
from ....plugins.cuda.table import Kernel

Grid = tuple[int, int, int]

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count. The kernel's
# arguments follow it in the same buffer, so that one call packs both.
_CONFIG = "@7IQQI0Q"
_STREAM = range(32, 40)  # its bytes
# A CUlaunchAttribute that sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
_EARLY_START_ADDRESS = ctypes.addressof(_EARLY_START)


def address(tensor: torch.Tensor | None) -> int:
    """An optional tensor as a kernel's argument."""
    return 0 if tensor is None else tensor.data_ptr()


class _ThreadBuffer(threading.local):
    """Launch configuration and arguments, and where each argument lies. The driver copies them at the launch."""

    def __init__(self, size: int, offsets: list[int]) -> None:
        buffer = (ctypes.c_uint64 * ceil_div(size, 8))()
        self.parts = buffer, (c_void_p * len(offsets))(*(ctypes.addressof(buffer) + offset for offset in offsets))


class _Layout:
    """How a launch is packed when the arguments at `late` come after all the others."""

    def __init__(self, kernel: Kernel, late: tuple[int, ...]) -> None:
        codes = [param.struct_code for param in kernel.params]
        order = [*(position for position in range(len(codes)) if position not in late), *late]
        whole, offsets = _CONFIG, [0] * len(codes)
        for position in order:
            whole += codes[position]
            offsets[position] = struct.calcsize(whole) - struct.calcsize(codes[position])
        known = struct.Struct(_CONFIG + "".join(codes[position] for position in order[: len(codes) - len(late)]))
        # The packed part on either side of the stream, and then the late arguments.
        rest = f"@{_STREAM.start}sQ{known.size - _STREAM.stop}s" + "".join(codes[position] for position in late)
        self.known, self.pack_rest = known, struct.Struct(rest).pack_into
        self.buffer = _ThreadBuffer(struct.calcsize(whole), offsets)


def _launch_without_attributes(config: ctypes.Array[ctypes.c_uint64], function: c_void_p, *arguments: object) -> int:
    """`cuLaunchKernelEx` for drivers before CUDA 11.8, which lack it."""
    *geometry, stream, _, _ = struct.unpack_from(_CONFIG, config)
    return int(driver.library().cuLaunchKernel(function, *geometry, c_void_p(stream), *arguments))


class Launcher:
    """A loaded kernel of one device."""

    def __init__(self, kernel: Kernel, function: c_void_p, device: driver.Device, index: int) -> None:
        self._kernel = kernel
        self._function = function
        self._device = device
        self._index = index
        self._plain = _Layout(kernel, ())
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._launch: Callable[..., int] = getattr(driver.library(), "cuLaunchKernelEx", _launch_without_attributes)

    def __call__(self, grid: Grid, threads: int, shared_bytes: int, *args: float | bytes, early: bool = False) -> None:
        """Launch with `args` in the table's order: pointers as integers (0 for none), arrays as bytes.

        `early` lets the kernel start before the stream's previous kernel has ended. It needs
        `Gpu.starts_early`, and a kernel that calls `wait_for_previous_kernel`.
        """
        layout, stream = self._plain, current_stream(self._index)
        buffer, arguments = layout.buffer.parts
        layout.known.pack_into(
            buffer, 0, *grid, threads, 1, 1, shared_bytes, stream, _EARLY_START_ADDRESS, early, *args
        )
        self._submit(buffer, arguments)

    def bind(
        self, grid: Grid, threads: int, shared_bytes: int, *args: float | bytes | EllipsisType, early: bool = False
    ) -> Callable[..., None]:
        """A launch to repeat, which takes only the arguments that are `...` here. The others are packed once."""
        late = tuple([position for position, value in enumerate(args) if value is ...])
        layout = self._layouts.get(late) or self._layouts.setdefault(late, _Layout(self._kernel, late))
        values = [value for value in args if value is not ...]
        known = layout.known.pack(*grid, threads, 1, 1, shared_bytes, 0, _EARLY_START_ADDRESS, early, *values)
        before, after = known[: _STREAM.start], known[_STREAM.stop :]
        pack, local, index, submit = layout.pack_rest, layout.buffer, self._index, self._submit

        def launch(*values: float | bytes) -> None:
            buffer, arguments = local.parts
            pack(buffer, 0, before, current_stream(index), after, *values)
            submit(buffer, arguments)

        return launch

    def _submit(self, buffer: object, arguments: object) -> None:
        if current_device() == self._index:
            if not self._launch(buffer, self._function, arguments, None):
                return
            # Nothing was launched. The usual cause is a thread that has no context yet.
            self._device.adopt_thread()
        with self._device.current():
            status = self._launch(buffer, self._function, arguments, None)
        if status:
            raise driver.DriverError(f"Launching {self._kernel.name}", status)
