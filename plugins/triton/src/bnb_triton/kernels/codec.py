"""Both codecs, and rows of a table. Each program takes TILE elements, and writes nothing past the last."""

from __future__ import annotations

import triton
import triton.language as tl

from .blocks import look_up, nearest, normalize, scales_at
from .four_bit_types import code_values, encode
from .types import Int, Long, Pointer, Size, Width


@triton.jit
def _narrow(x, dtype: tl.constexpr):
    """For AMD, Triton 3.6 folds a product and its cast to float16 into x·y + 0, which loses the sign of a zero."""
    y = x.to(dtype)
    if dtype == tl.float16:
        sign = (x.to(tl.uint32, bitcast=True) >> 16 & 0x8000).to(tl.uint16)
        y = (y.to(tl.uint16, bitcast=True) | sign).to(dtype, bitcast=True)
    return y


@triton.jit
def _normalized_tile(x, count, absmax, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Stores the absmax of this program's blocks."""
    first = tl.program_id(0).to(tl.int64) * TILE
    at = first + tl.arange(0, TILE)
    values, largest = normalize(tl.load(x + at, at < count, 0.0).to(tl.float32), BLOCK)
    blocks = first // BLOCK + tl.arange(0, TILE // BLOCK)
    tl.store(absmax + blocks, largest, blocks * BLOCK < count)
    return at, values


@triton.jit
def quantize_4bit(
    x: Pointer, count: Size, packed: Pointer, size: Size, absmax: Pointer,
    KIND: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """`packed` has `size` bytes."""
    _, values = _normalized_tile(x, count, absmax, BLOCK, TILE)
    code = encode(values, KIND)
    high, low = tl.split(tl.reshape(code, [TILE // 2, 2]))
    at = tl.program_id(0).to(tl.int64) * (TILE // 2) + tl.arange(0, TILE // 2)
    tl.store(packed + at, (high * 16 + low).to(tl.uint8), at < size)


@triton.jit
def quantize_8bit(
    x: Pointer, count: Size, search: Pointer, codes: Pointer, absmax: Pointer, BLOCK: tl.constexpr, TILE: tl.constexpr
):
    at, values = _normalized_tile(x, count, absmax, BLOCK, TILE)
    tl.store(codes + at, nearest(values, search).to(tl.uint8), at < count)


@triton.jit
def dequantize(
    stored: Pointer, size: Size, codebook: Pointer,
    absmax: Pointer, codes: Pointer, book: Pointer, offset: Pointer, block_shift: Int, group_shift: Int,
    first: Size, count: Size, out: Pointer, KIND: tl.constexpr, BITS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Decodes `count` elements of the `size` bytes in `stored`, from `first` on, which is a multiple of 32."""
    start = tl.program_id(0).to(tl.int64) * TILE
    # Each run of 8 elements has one scale.
    runs = start + tl.arange(0, TILE // 8) * 8
    scales = scales_at((first + runs) >> block_shift, runs < count, absmax, codes, book, offset, group_shift)
    at = (first + start) // (8 // BITS) + tl.arange(0, TILE // 8 * BITS)
    found = tl.load(stored + at, at < size, 0)
    if BITS == 4:
        found = tl.interleave(found >> 4, found & 15)
        values = code_values(codebook, KIND)
    else:
        values = tl.load(codebook + tl.arange(0, 256))
    decoded = tl.reshape(look_up(values, found), [TILE // 8, 8]) * scales[:, None]
    places = start + tl.arange(0, TILE)
    tl.store(out + places, _narrow(tl.reshape(decoded, [TILE]), out.dtype.element_ty), places < count)


@triton.jit
def elements_at(at, mask, packed, values, absmax, codes, book, offset, block_shift, group_shift):
    """Any elements of a 4-bit weight, in float32."""
    byte = tl.load(packed + (at >> 1), mask, 0).to(tl.int32)
    value = look_up(values, tl.where(at & 1 == 0, byte >> 4, byte & 15))
    return value * scales_at(at >> block_shift, mask, absmax, codes, book, offset, group_shift)


@triton.jit
def _chosen_row(rows, n, k, TILE: tl.constexpr):
    """Program (i, j) takes tile j of row `rows[i]`, or of row i. Compiled with `debug`, a bad index fails."""
    place = tl.program_id(0).to(tl.int64)
    row = place if rows is None else tl.load(rows + place).to(tl.int64)
    tl.device_assert((row >= 0) & (row < n), "an index lies outside [0, num_embeddings)")
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    return tl.minimum(tl.maximum(row, 0), n - 1), columns, place * k + columns


@triton.jit
def gather_4bit(
    rows: Pointer, packed: Pointer, codebook: Pointer,
    absmax: Pointer, codes: Pointer, book: Pointer, offset: Pointer, block_shift: Int, group_shift: Int,
    n: Long, k: Width, out: Pointer, KIND: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, columns, places = _chosen_row(rows, n, k, TILE)
    values = code_values(codebook, KIND)
    found = elements_at(
        row * k + columns, columns < k, packed, values, absmax, codes, book, offset, block_shift, group_shift
    )
    tl.store(out + places, _narrow(found, out.dtype.element_ty), columns < k)


@triton.jit
def gather_int8(rows: Pointer, codes: Pointer, scales: Pointer, n: Long, k: Width, out: Pointer, TILE: tl.constexpr):
    row, columns, places = _chosen_row(rows, n, k, TILE)
    found = tl.load(codes + row * k + columns, columns < k, 0).to(tl.float32) * tl.load(scales + row) * (1 / 127)
    tl.store(out + places, _narrow(found, out.dtype.element_ty), columns < k)
