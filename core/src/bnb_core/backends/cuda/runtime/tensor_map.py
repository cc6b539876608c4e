"""Descriptors for Hopper's tensor copy engine."""

import ctypes
import functools
from ctypes import c_uint32, c_uint64, c_void_p

from ....plugins.cuda import driver

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_UINT8 = 0
_SWIZZLES = {64: 2, 128: 3}
_FETCH_128_BYTES = 2  # CU_TENSOR_MAP_L2_PROMOTION_L2_128B


@functools.lru_cache(maxsize=8192)
def planes(
    device: driver.Device, rows: int, row_bytes: int, width: int, box_rows: int, box_planes: int, address: int
) -> bytes:
    """A matrix seen as u8[row_bytes / width][rows][width], copied `box_planes` by `box_rows` at a time.

    If `width` does not divide the rows, they are one plane, copied `width` bytes by `box_rows` at a time.
    `width` is 64 or 128, and the copy is swizzled to match. A map only describes addresses, so
    it stays right for any tensor that comes to lie there.
    """
    buffer = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    start = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _MAP_ALIGNMENT
    plane_bytes, box_planes = (row_bytes, 1) if row_bytes % width else (width, box_planes)
    sizes = (c_uint64 * 3)(plane_bytes, rows, row_bytes // plane_bytes)
    strides = (c_uint64 * 2)(row_bytes, plane_bytes)
    box = (c_uint32 * 3)(width, box_rows, box_planes)
    steps = (c_uint32 * 3)(1, 1, 1)
    layout = 0, _SWIZZLES[width], _FETCH_128_BYTES, 0  # no interleave; zeros outside the tensor
    with device.current():
        driver.call(
            "cuTensorMapEncodeTiled", c_void_p(start), _UINT8, 3, c_void_p(address), sizes, strides, box, steps, *layout
        )
    return ctypes.string_at(start, _MAP_BYTES)
