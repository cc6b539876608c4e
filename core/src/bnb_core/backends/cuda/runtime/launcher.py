"""Launches one kernel on torch's current stream, in as little host time as Python allows."""

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable
from ctypes import c_void_p
from operator import itemgetter
from types import EllipsisType

import torch

from ...._torch.private import current_device, empty_on_gpu
from ...._torch.private import current_stream as current_stream
from ....formats.sizes import ceil_div
from ....plugins.cuda import driver
from ....plugins.cuda.table import Kernel
from ....plugins.cuda.table.spec import check_names
from .memory import OUT_OF_MEMORY, reclaiming

Grid = tuple[int, int, int]
# A pointer is an integer, 0 for none. An array, a struct or a tensor map is bytes.
Argument = float | bytes
# Launches again with the same arguments and stream. Returns False if it could not, as when another GPU is current.
Replay = Callable[[], bool]

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count. The kernel's
# arguments follow it in the same buffer, so that one call packs both.
_CONFIG = "@7IQQI0Q"
_GRID, _STREAM = range(12), range(32, 40)  # their bytes
# Two CUlaunchAttributes: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION of (2, 1, 1), and then
# CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION. A launch takes either, both or neither.
_ATTRIBUTES = (ctypes.c_uint32 * 18 * 2)((4, 0, 2, 1, 1), (6, 0, 1))  # type: ignore[misc]
_PAIRED_ADDRESS, _DEPENDENT_ADDRESS = map(ctypes.addressof, _ATTRIBUTES)


def address(tensor: torch.Tensor | None) -> int:
    """An optional tensor as a kernel's argument."""
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(1024)
def allocator(index: int, dtype: torch.dtype, *shape: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """`like.new_empty(shape, dtype=dtype)` for a tensor on GPU `index`, in half the time."""
    shape = tuple(map(int, shape))  # a stated shape may hold NumPy's integers
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    def allocate(like: torch.Tensor) -> torch.Tensor:
        if type(like) is torch.Tensor and current_device() == index:
            return empty_on_gpu(shape, strides, dtype)
        return like.new_empty(shape, dtype=dtype)

    return allocate


class _ThreadBuffer(threading.local):
    """Launch configuration and arguments, and where each argument lies. The driver copies them at the launch."""

    def __init__(self, size: int, offsets: list[int]) -> None:
        buffer = (ctypes.c_uint64 * ceil_div(size, 8))()
        self.parts = buffer, (c_void_p * len(offsets))(*(ctypes.addressof(buffer) + offset for offset in offsets))


class _Layout:
    """How a launch is packed when its arguments come in the order of `known` and then `late`."""

    def __init__(self, params: tuple[tuple[str, str], ...], known: tuple[str, ...], late: tuple[str, ...]) -> None:
        codes, whole, offsets = dict(params), _CONFIG, {}
        for name in known + late:
            whole += codes[name]
            offsets[name] = struct.calcsize(whole) - struct.calcsize(codes[name])
        self.known = struct.Struct(_CONFIG + "".join(codes[name] for name in known))
        # The packed part on either side of the stream, and then the late arguments.
        rest = f"Q{self.known.size - _STREAM.stop}s" + "".join(codes[name] for name in late)
        self.pack_rest = struct.Struct(f"@{_STREAM.start}s{rest}").pack_into
        self.pack_grid_and_rest = struct.Struct(f"@3I{_STREAM.start - _GRID.stop}s{rest}").pack_into
        self.buffer = _ThreadBuffer(struct.calcsize(whole), [offsets[name] for name in codes])


# A kernel's variants share their layouts, so that a length which needs a new variant does not wait for them.
_layout = functools.cache(_Layout)


def _launch_without_attributes(config: ctypes.Array[ctypes.c_uint64], function: c_void_p, *arguments: object) -> int:
    """`cuLaunchKernelEx` for drivers before CUDA 11.8, which lack it."""
    *geometry, stream, _, _ = struct.unpack_from(_CONFIG, config)
    return int(driver.library().cuLaunchKernel(function, *geometry, c_void_p(stream), *arguments))


class Launcher:
    """A loaded kernel of one device. Its arguments go by the names in the kernel table, in any order.

    `dependent` asks for programmatic dependent launch, which lets the kernel start before the stream's previous one
    has ended. It needs `Gpu.has_dependent_launch`, and a kernel that calls `wait_for_previous_kernel`.
    `paired` makes a cluster of every two CTAs along x, from sm_90 on.
    """

    def __init__(self, kernel: Kernel, function: c_void_p, device: driver.Device, index: int) -> None:
        self._kernel = kernel
        self._function = function
        self._device = device
        self._index = index
        self._names = tuple(param.name for param in kernel.params)
        self._in_order = itemgetter(*self._names)
        self._params = tuple([(param.name, param.struct_code) for param in kernel.params])
        self._plain = _layout(self._params, self._names, ())
        self._layouts: dict[tuple[tuple[str, ...], tuple[str, ...]], _Layout] = {}
        self._launch: Callable[..., int] = getattr(driver.library(), "cuLaunchKernelEx", _launch_without_attributes)

    @property
    def name(self) -> str:
        return self._kernel.name

    def __call__(
        self, grid: Grid, threads: int, shared_bytes: int = 0, /, *positional: Argument, **arguments: Argument
    ) -> None:
        """Launch once."""
        if positional:
            arguments = dict(zip(self._names, positional, strict=True))
        self.launch(grid, threads, shared_bytes, arguments)

    def launch(self, grid: Grid, threads: int, shared_bytes: int, arguments: dict[str, Argument]) -> None:
        """The same, a microsecond quicker."""
        try:
            values = self._in_order(arguments)
        except KeyError:
            values = ()
        if len(values) != len(arguments) or not values:
            check_names(f"A launch of {self.name}", self._kernel.params, arguments)
        layout, stream = self._plain, current_stream(self._index)
        buffer, pointers = layout.buffer.parts
        layout.known.pack_into(buffer, 0, *grid, threads, 1, 1, shared_bytes, stream, 0, 0, *values)
        self._submit(buffer, pointers)

    def bind(
        self,
        grid: Grid,
        threads: int,
        shared_bytes: int = 0,
        dependent: bool = False,
        paired: bool = False,
        /,
        **arguments: Argument | EllipsisType,
    ) -> Callable[..., None]:
        """A launch to repeat. It takes the arguments that are `...` here, by position, in the order written here."""
        layout, before, after = self._pack(grid, threads, shared_bytes, dependent, arguments, paired)
        pack, local, index, submit = layout.pack_rest, layout.buffer, self._index, self._submit

        def launch(*values: Argument) -> None:
            buffer, pointers = local.parts
            pack(buffer, 0, before, current_stream(index), after, *values)
            submit(buffer, pointers)

        return launch

    def bind_open(
        self, threads: int, shared_bytes: int = 0, dependent: bool = False, /, **arguments: Argument | EllipsisType
    ) -> Callable[..., None]:
        """Like `bind`, but the launch takes a grid and a stream's handle before its arguments."""
        layout, before, after = self._pack((0, 0, 0), threads, shared_bytes, dependent, arguments)
        pack, local, block, submit = layout.pack_grid_and_rest, layout.buffer, before[_GRID.stop :], self._submit

        def launch(grid: Grid, stream: int, *values: Argument) -> None:
            buffer, pointers = local.parts
            pack(buffer, 0, *grid, block, stream, after, *values)
            submit(buffer, pointers)

        return launch

    def recorder(self, *late: str) -> Callable[[], Replay]:
        """For the bound launches that take the arguments `late`. Call it right after one, to get that one's replay."""
        (local,) = (layout.buffer for (_, names), layout in self._layouts.items() if names == late)
        start, function, index = self._launch, self._function, self._index

        def record() -> Replay:
            shared, places = local.parts
            buffer = type(shared).from_buffer_copy(shared)
            shift = ctypes.addressof(buffer) - ctypes.addressof(shared)
            pointers = type(places)(*[(place or 0) + shift for place in places[:]])
            return lambda: current_device() == index and not start(buffer, function, pointers, None)

        return record

    def _pack(
        self,
        grid: Grid,
        threads: int,
        shared_bytes: int,
        dependent: bool,
        arguments: dict[str, Argument | EllipsisType],
        paired: bool = False,
    ) -> tuple[_Layout, bytes, bytes]:
        """The layout, and what is known of the buffer before and after the stream."""
        known = {name: value for name, value in arguments.items() if value is not ...}
        names = tuple(known), tuple([name for name in arguments if name not in known])
        if (layout := self._layouts.get(names)) is None:
            check_names(f"A launch of {self.name}", self._kernel.params, arguments)
            layout = self._layouts[names] = _layout(self._params, *names)
        attributes = _PAIRED_ADDRESS if paired else _DEPENDENT_ADDRESS, paired + dependent
        packed = layout.known.pack(*grid, threads, 1, 1, shared_bytes, 0, *attributes, *known.values())
        return layout, packed[: _STREAM.start], packed[_STREAM.stop :]

    def _submit(self, buffer: object, arguments: object) -> None:
        if current_device() == self._index:
            if not self._launch(buffer, self._function, arguments, None):
                return
            # Nothing was launched. The usual cause is a thread that has no context yet.
            self._device.adopt_thread()
        try:
            # A kernel's first launch may allocate, for its threads' stacks.
            reclaiming(self._launch_in_context, buffer, arguments)
        except driver.DriverError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. {error}") from error

    def _launch_in_context(self, buffer: object, arguments: object) -> None:
        with self._device.current():
            status = self._launch(buffer, self._function, arguments, None)
        if status:
            raise driver.DriverError(f"Launching {self._kernel.name}", status)
