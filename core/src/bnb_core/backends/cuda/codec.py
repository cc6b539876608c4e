"""Launches the kernels that quantize and dequantize blocks."""

import math
import struct

import torch
from torch import Tensor

from ...formats.four_bit_types import FOUR_BIT_TYPES, FourBitType
from ...formats.scales import NAN_CODE, Nested, Scales
from ...formats.sizes import ceil_div
from ...plugins.cuda.table.codec import DEQUANTIZE_THREADS, GROUPS_PER_THREAD, QUANTIZE_THREADS
from .runtime.gpu import TYPE_NAMES, Gpu

_QUANTIZE_SPAN = QUANTIZE_THREADS * GROUPS_PER_THREAD * 8
_DEQUANTIZE_SPAN = DEQUANTIZE_THREADS * GROUPS_PER_THREAD * 8


def _search_arguments(kind: FourBitType) -> tuple[bytes, bytes, bool]:
    thresholds = (*kind.thresholds, *[math.inf] * (16 - len(kind.thresholds)))
    codes = (*kind.codes, *[0] * (16 - len(kind.codes)))
    return struct.pack("16f", *thresholds), struct.pack("16I", *codes), kind.sign_magnitude


# These travel as kernel arguments, so nothing is copied to the device and a graph can capture the launch.
BOOKS = {name: struct.pack("16f", *kind.values) for name, kind in FOUR_BIT_TYPES.items()}
_SEARCHES = {name: _search_arguments(kind) for name, kind in FOUR_BIT_TYPES.items()}


def scale_arguments(scales: Scales) -> tuple[int, int, int, int, int, int]:
    """The arguments for the table's `SCALES`."""
    blocksize, absmax, codes, book, offset, group = scales
    block_shift = blocksize.bit_length() - 1
    if codes is None or book is None or offset is None:
        return absmax.data_ptr(), 0, 0, 0, block_shift, 0
    return absmax.data_ptr(), codes.data_ptr(), book.data_ptr(), offset.data_ptr(), block_shift, group.bit_length() - 1


def _quantize(
    gpu: Gpu, kernel: str, x: Tensor, codes: Tensor, blocksize: int, most_ctas: int, *args: int | bytes
) -> tuple[Tensor, Tensor]:
    n = x.numel()
    absmax = x.new_empty(ceil_div(n, blocksize), dtype=torch.float32)
    if n:
        grid = min(ceil_div(n, _QUANTIZE_SPAN), most_ctas), 1, 1
        launch, block_shift = gpu.kernel(kernel), blocksize.bit_length() - 1
        launch(grid, QUANTIZE_THREADS, 0, x.data_ptr(), codes.data_ptr(), absmax.data_ptr(), n, block_shift, *args)
    return codes, absmax


def quantize_4bit(gpu: Gpu, x: Tensor, blocksize: int, quant_type: str) -> tuple[Tensor, Tensor]:
    packed = x.new_empty((x.numel() + 1) // 2, dtype=torch.uint8)
    kernel = f"quantize_4bit_{TYPE_NAMES[x.dtype]}"
    return _quantize(gpu, kernel, x, packed, blocksize, 32 * gpu.multiprocessors, *_SEARCHES[quant_type])


def _quantize_by_book(
    gpu: Gpu, kernel: str, x: Tensor, book: Tensor, blocksize: int, *args: int
) -> tuple[Tensor, Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    # Each CTA first builds a search table, so there are only as many as fit at once.
    return _quantize(gpu, kernel, x, codes, blocksize, 2 * gpu.multiprocessors, book.data_ptr(), *args)


def quantize_8bit(gpu: Gpu, x: Tensor, book: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    return _quantize_by_book(gpu, f"quantize_8bit_{TYPE_NAMES[x.dtype]}", x, book, blocksize)


def quantize_scales(gpu: Gpu, scales: Tensor, book: Tensor, group: int) -> Nested:
    """Needs at least one scale."""
    mean, offset, own_book = scales.mean(), scales.new_empty(()), torch.empty_like(book)
    arguments = mean.data_ptr(), NAN_CODE, offset.data_ptr(), own_book.data_ptr()
    return Nested(*_quantize_by_book(gpu, "quantize_scales", scales, book, group, *arguments), own_book, offset)


def _dequantize(gpu: Gpu, kernel: str, codes: Tensor, out: Tensor, *args: int | bytes) -> None:
    if n := out.numel():
        launch = gpu.kernel(f"{kernel}_{TYPE_NAMES[out.dtype]}")
        launch((ceil_div(n, _DEQUANTIZE_SPAN), 1, 1), DEQUANTIZE_THREADS, 0, codes.data_ptr(), out.data_ptr(), *args)


def dequantize_4bit(gpu: Gpu, packed: Tensor, scales: Scales, quant_type: str, out: Tensor, first: int = 0) -> None:
    """Fill `out` with the elements from `first` on, which is a multiple of 8."""
    _dequantize(gpu, "dequantize_4bit", packed, out, first, out.numel(), *scale_arguments(scales), BOOKS[quant_type])


def dequantize_8bit(gpu: Gpu, codes: Tensor, scales: Scales, book: Tensor, out: Tensor) -> None:
    _dequantize(gpu, "dequantize_8bit", codes, out, out.numel(), *scale_arguments(scales), book.data_ptr())
