"""Tensor maps: the descriptors by which Hopper's Tensor Memory Accelerator (TMA) copies tiles."""

import ctypes
import threading
from collections.abc import Callable
from ctypes import c_uint32, c_uint64, c_void_p
from functools import partial

import torch

from ....plugins.cuda import driver

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_ADDRESSES_KEPT = 16
_UINT8 = 0
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_FETCH_128_BYTES = 2  # CU_TENSOR_MAP_L2_PROMOTION_L2_128B
_ELEMENTS = {torch.int8: _UINT8, torch.float16: 6, torch.bfloat16: 9}
_Three = tuple[int, int, int]


class _Scratch(threading.local):
    """Aligned room for the driver to write a map."""

    def __init__(self) -> None:
        room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        self.map = (ctypes.c_char * _MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _MAP_ALIGNMENT)


_scratch = _Scratch()


def planes(
    device: driver.Device, rows: int, row_bytes: int, width: int, box_rows: int, box_planes: int, address: int
) -> bytes:
    """A matrix seen as u8[row_bytes / width][rows][width], copied `box_planes` by `box_rows` at a time.

    If `width` does not divide the rows, they are one plane, copied `width` bytes by `box_rows` at a time.
    `width` is 32, 64 or 128, and the copy is swizzled to match. A map only describes addresses, so
    it stays right for any tensor that comes to lie there.
    """
    plane_bytes, box_planes = (row_bytes, 1) if row_bytes % width else (width, box_planes)
    sizes, box = (plane_bytes, rows, row_bytes // plane_bytes), (width, box_rows, box_planes)
    return _encode(device, torch.int8, sizes, (row_bytes, plane_bytes), box, address)


def _encode(
    device: driver.Device, dtype: torch.dtype, sizes: _Three, strides: tuple[int, int], box: _Three, address: int
) -> bytes:
    """`strides` are in bytes."""
    shape = (c_uint64 * 3)(*sizes), (c_uint64 * 2)(*strides), (c_uint32 * 3)(*box), (c_uint32 * 3)(1, 1, 1)
    layout = 0, _SWIZZLES[box[0] * dtype.itemsize], _FETCH_128_BYTES, 0  # no interleave; zeros outside the tensor
    with device.current():
        driver.call("cuTensorMapEncodeTiled", _scratch.map, _ELEMENTS[dtype], 3, c_void_p(address), *shape, *layout)
    return _scratch.map.raw


class TensorMap:
    """`planes` for one shape at any address. Encoding takes microseconds, so it moves a map that it has made.

    torch's allocator hands out the same few addresses again and again, so `at` also remembers some.
    """

    def __init__(
        self, device: driver.Device, rows: int, row_bytes: int, width: int, box_rows: int, box_planes: int
    ) -> None:
        self._start(partial(planes, device, rows, row_bytes, width, box_rows, box_planes))

    def _start(self, encode: Callable[[int], bytes]) -> None:
        self._encode = encode
        self._replace_address, self._last = driver.library().cuTensorMapReplaceAddress, b""
        self._recent: dict[int, bytes] = {}

    def at(self, address: int) -> bytes:
        if (encoded := self._recent.get(address)) is None:
            if len(self._recent) >= _ADDRESSES_KEPT:
                self._recent.clear()
            encoded = self._recent[address] = self.moved_to(address)
        return encoded

    def moved_to(self, address: int) -> bytes:
        scratch = _scratch.map
        scratch.raw = encoded = self._last
        # The driver may refuse a thread that has no context yet. Encoding lends it one, and reports real errors.
        if encoded and not self._replace_address(scratch, c_void_p(address)):
            return scratch.raw
        self._last = encoded = self._encode(address)
        return encoded


class MatrixMap(TensorMap):
    """One plane of values whose rows lie `pitch` values apart, copied 128 bytes by `box_rows` at a time."""

    def __init__(
        self, device: driver.Device, dtype: torch.dtype, rows: int, columns: int, pitch: int, box_rows: int
    ) -> None:
        stride, box = pitch * dtype.itemsize, (128 // dtype.itemsize, box_rows, 1)
        self._start(partial(_encode, device, dtype, (columns, rows, 1), (stride, stride), box))


class Placed(dict[TensorMap, bytes]):
    """The maps of whatever lies at one `address`, each made when it is first looked up."""

    __slots__ = ("address",)

    def __init__(self, address: int) -> None:
        self.address = address

    def __missing__(self, tensor_map: TensorMap) -> bytes:
        encoded = self[tensor_map] = tensor_map.moved_to(self.address)
        return encoded
