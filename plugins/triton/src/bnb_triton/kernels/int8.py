"""LLM.int8. `outliers` are the words of an `OutlierList`."""

from __future__ import annotations

import triton
import triton.language as tl

from .blocks import is_finite, magnitude_bits
from .types import Float, Int, Pointer, Width

# Adding this to a small float32 rounds it to a whole number, which is then in the lowest bits of the sum.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_OUTLIERS_PER_STEP = tl.constexpr(16)
# Programs that run together take this many tiles of tokens, so that both operands stay in the cache.
_BAND = tl.constexpr(8)


@triton.jit
def scale_rows(x: Pointer, k: Width, threshold: Float, scales: Pointer, flags: Pointer, TILE: tl.constexpr):
    """A program for each row. With `flags`, which start as zeros, it leaves outliers out and marks their columns."""
    x += tl.program_id(0).to(tl.int64) * k
    largest = tl.zeros([TILE], tl.int32)
    for done in range(0, k, TILE):
        columns = done + tl.arange(0, TILE)
        values = tl.load(x + columns, columns < k, 0.0).to(tl.float32)
        if flags is not None:
            is_outlier = (tl.abs(values) >= threshold) & (columns < k)
            tl.store(flags + columns, 1, is_outlier)
            values = tl.where(is_outlier, 0.0, values)
        largest = tl.maximum(largest, magnitude_bits(values))
    tl.store(scales + tl.program_id(0), tl.max(largest, 0).to(tl.float32, bitcast=True))


@triton.jit
def encode_rows(
    x: Pointer, k: Width, scales: Pointer, flags: Pointer, codes: Pointer, outliers: Pointer, TILE: tl.constexpr
):
    """A program for each row. With `flags`, the marked columns get zeros, and the first program lists them."""
    start, scale = tl.program_id(0).to(tl.int64) * k, tl.load(scales + tl.program_id(0))
    lift = tl.where(scale < 2.0**-100, 2.0**64, 1.0).to(tl.float32)
    factor = tl.div_rn(tl.full([], 127.0, tl.float32), scale * lift)
    for done in range(0, k, TILE):
        columns = done + tl.arange(0, TILE)
        values = tl.load(x + start + columns, columns < k, 0.0).to(tl.float32) * lift * factor
        kept = is_finite(values)
        if flags is not None:
            kept &= tl.load(flags + columns, columns < k, 0) == 0
        rounded = (tl.where(kept, values, 0.0) + _ROUNDER).to(tl.int32, bitcast=True)
        tl.store(codes + start + columns, rounded.to(tl.int8), columns < k)
    if flags is not None:  # noqa: SIM102, since only this condition is a constant
        if tl.program_id(0) == 0:
            count = 0
            for done in range(0, k, TILE):
                columns = done + tl.arange(0, TILE)
                marked = tl.load(flags + columns, columns < k, 0).to(tl.int32)
                tl.store(outliers + count + tl.cumsum(marked, 0), columns, marked != 0)
                count += tl.sum(marked, 0)
            tl.store(outliers, count)


@triton.jit
def int8_product(
    codes: Pointer, scales: Pointer, x: Pointer, outliers: Pointer, out: Pointer, m: Int,
    weight: Pointer, weight_scales: Pointer, bias: Pointer, n: Width, k: Width,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """codes·weightᵀ, a program for each tile of TOKENS × ROWS. Without `scales`, `out` takes the integer sums."""
    per_band = _BAND * tl.cdiv(n, ROWS)
    band, place = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, TOKENS) - band, _BAND)
    tokens = (band + place % height) * TOKENS + tl.arange(0, TOKENS)
    rows = place // height * ROWS + tl.arange(0, ROWS)
    # Rows and tokens past the end repeat the last one.
    token_at, row_at = tl.minimum(tokens, m - 1).to(tl.int64), tl.minimum(rows, n - 1).to(tl.int64)
    terms = tl.arange(0, STEP)
    sums = tl.zeros([ROWS, TOKENS], tl.int32)
    for done in range(0, k, STEP):
        weights = tl.load(weight + done + row_at[:, None] * k + terms[None, :], terms[None, :] < k - done, 0)
        inputs = tl.load(codes + done + token_at[None, :] * k + terms[:, None], terms[:, None] < k - done, 0)
        sums = tl.dot(weights, inputs, sums, out_dtype=tl.int32)

    if scales is None:
        result = sums
    else:
        result = sums.to(tl.float32) * (tl.load(scales + token_at) / 127)[None, :]
        if outliers is not None:
            count = tl.load(outliers)
            for done in tl.range(0, count, _OUTLIERS_PER_STEP, num_stages=1):
                which = done + tl.arange(0, _OUTLIERS_PER_STEP)
                columns = tl.load(outliers + 1 + which, which < count, 0)
                exact = tl.load(x + token_at[None, :] * k + columns[:, None], which[:, None] < count, 0.0)
                factors = tl.load(weight + row_at[:, None] * k + columns[None, :]).to(tl.float32).to(exact.dtype)
                result = tl.dot(factors, exact, result, input_precision="ieee")
        result *= (tl.load(weight_scales + row_at) / 127)[:, None]
        if bias is not None:
            result += tl.load(bias + row_at).to(out.dtype.element_ty).to(tl.float32)[:, None]
    inside = (tokens[None, :] < m) & (rows[:, None] < n)
    tl.store(out + tokens.to(tl.int64)[None, :] * n + rows[:, None], result.to(out.dtype.element_ty), inside)
