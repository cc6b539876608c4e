"""Products with a 4-bit weight of n × k, or with a stack of such experts.

The first axis of a grid counts tiles of TOKENS rows of `x`, and then tiles of the result's columns.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .blocks import decode_scales, load_scales, look_up, scales_at
from .codec import elements_at
from .four_bit_types import code_values
from .types import Int, Pointer, Width


@triton.jit
def _place(m, tiles, starts, experts, TOKENS: tl.constexpr, EXPERTS: tl.constexpr):
    """This program's tile of columns, its expert, its first token, and how many are left from there, if any.

    Each expert's tokens make up whole tiles. Whatever `starts` holds, no tile reaches outside x.
    """
    tile, expert = tl.program_id(0) % tiles, 0
    first, end = tile * TOKENS, m
    if starts is not None:
        each = tl.arange(0, EXPERTS)
        firsts = tl.load(starts + each - 1, (each > 0) & (each < experts), 0)
        firsts = tl.minimum(tl.maximum(firsts, 0), m).to(tl.int32)
        ends = tl.minimum(tl.maximum(tl.load(starts + each, each < experts - 1, m), firsts), m).to(tl.int32)
        counts = tl.where(each < experts, (ends - firsts + TOKENS - 1) // TOKENS, 0)
        within = tile - (tl.cumsum(counts, 0) - counts)
        mine = (within >= 0) & (within < counts)
        expert = tl.sum(tl.where(mine, each, 0), 0)
        first = tl.sum(tl.where(mine, firsts + within * TOKENS, 0), 0)
        end = tl.sum(tl.where(mine, ends, 0), 0)
    return tl.program_id(0) // tiles, expert, first.to(tl.int64), end - first


@triton.jit
def _finish(sums, columns, width, bias, out, first, left):
    """`sums` has a row for each of the result's `columns`."""
    if bias is not None:
        sums += tl.load(bias + columns, columns < width, 0.0).to(out.dtype.element_ty).to(tl.float32)[:, None]
    tokens = tl.arange(0, sums.shape[1])[None, :]
    at = out + (first + tokens) * width + columns[:, None]
    tl.store(at, sums.to(out.dtype.element_ty), (tokens < left) & (columns[:, None] < width))


@triton.jit
def few_tokens(
    x: Pointer, out: Pointer, starts: Pointer, m: Int, tiles: Int, bias: Pointer, packed: Pointer, codebook: Pointer,
    absmax: Pointer, codes: Pointer, book: Pointer, offset: Pointer, block_shift: Int, group_shift: Int,
    experts: Int, n: Width, k: Width, KIND: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """x·Wᵀ for 16-bit x, with k and the block size multiples of 64. Each program takes ROWS rows of W.

    A step multiplies RUNS runs of 64 columns as one batch, which spreads k over the warps, and scales each run's sums.
    One look-up decodes both halves of a byte.

    Both operands are loaded as vectors, in the order in which NVIDIA's matrix units take them, with the columns of a
    run permuted alike. There the reshaping costs nothing. On other GPUs Triton moves the values where they belong.
    """
    part, expert, first, left = _place(m, tiles, starts, experts, TOKENS, EXPERTS)
    if left <= 0:
        return
    dtype: tl.constexpr = x.dtype.element_ty
    byte, values = tl.arange(0, 256), code_values(codebook, KIND)
    high = look_up(values, byte >> 4).to(dtype).to(tl.uint16, bitcast=True).to(tl.uint32)
    low = look_up(values, byte & 15).to(dtype).to(tl.uint16, bitcast=True).to(tl.uint32)
    pairs = high | low << 16

    runs, top = k // 64, part * ROWS
    # Rows past the end repeat the last one.
    last = n - 1 - top
    i = tl.arange(0, ROWS * RUNS * 32)  # [ROWS / 8, RUNS, 8 rows, 32 bytes]
    weight_run = i // 256 % RUNS
    weight_at = (tl.minimum(i // (256 * RUNS) * 8 + i // 32 % 8, last) * runs + weight_run) * 32 + i % 32
    j = tl.arange(0, TOKENS * RUNS * 64)  # [TOKENS / 8, 2 halves, RUNS, 8 tokens, 4 quarters, 8 columns]
    token, x_run = j // (512 * RUNS) * 8 + j // 32 % 8, j // 256 % RUNS
    x_at = token * k + x_run * 64 + j // 8 % 4 * 16 + j // (256 * RUNS) % 2 * 8 + j % 8
    scale_run = tl.arange(0, RUNS)[:, None]
    origin = (expert * n + top) * runs
    scale_at = origin + tl.minimum(tl.arange(0, ROWS), last)[None, :] * runs + scale_run
    packed += origin.to(tl.int64) * 32
    x += first * k

    sums = tl.zeros([RUNS, ROWS, TOKENS], tl.float32)
    # The weight is loaded a step ahead, into registers. Triton's own pipelining, through shared memory, is slower.
    found = tl.load(tl.max_contiguous(packed + weight_at, 8), weight_run < runs, 0)
    factor, code = load_scales(scale_at >> (block_shift - 6), scale_run < runs, absmax, codes, group_shift)
    for run in tl.range(0, runs, RUNS, num_stages=1):
        ahead = run + RUNS
        next_found = tl.load(tl.max_contiguous(packed + ahead * 32 + weight_at, 8), weight_run < runs - ahead, 0)
        blocks = (scale_at + ahead) >> (block_shift - 6)
        next_factor, next_code = load_scales(blocks, scale_run < runs - ahead, absmax, codes, group_shift)
        inputs = tl.load(x + run * 64 + x_at, (token < left) & (x_run < runs - run), 0.0)
        scales = decode_scales(factor, code, book, offset)
        both = tl.gather(pairs, found.to(tl.int32), 0)
        weights = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(dtype, bitcast=True)
        weights = tl.permute(tl.reshape(weights, [ROWS // 8, RUNS, 8, 4, 4, 4]), 1, 0, 2, 4, 3, 5)
        inputs = tl.permute(tl.reshape(inputs, [TOKENS // 8, 2, RUNS, 8, 4, 2, 4]), 2, 1, 5, 4, 6, 0, 3)
        products = tl.dot(tl.reshape(weights, [RUNS, ROWS, 64]), tl.reshape(inputs, [RUNS, 64, TOKENS]))
        sums += products * scales[:, :, None]
        found, factor, code = next_found, next_factor, next_code
    _finish(tl.sum(sums, 0), top + tl.arange(0, ROWS), n, bias, out, first, left)


@triton.jit
def _decoded_tile(
    row, rows_left, column, k, packed, values, absmax, codes, book, offset, block_shift, group_shift,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE_RUNS: tl.constexpr,
):  # fmt: skip
    """The tile of W that starts at `row` and `column`, in float32, with zeros outside W."""
    inside = tl.arange(0, ROWS)[:, None] < rows_left
    if WHOLE_RUNS:
        starts = (row + tl.arange(0, ROWS)[:, None]) * (k // 32) + column // 32
        runs, each = tl.arange(0, COLUMNS // 32)[None, :], tl.arange(0, COLUMNS // 2)[None, :]
        runs_left = (k - column) // 32
        found = tl.load(packed + starts * 16 + each, inside & (each < runs_left * 16), 0)
        inside &= runs < runs_left
        scales = scales_at((starts + runs) >> (block_shift - 5), inside, absmax, codes, book, offset, group_shift)
        tile = look_up(values, tl.interleave(found >> 4, found & 15))
        tile = tl.reshape(tile, [ROWS, COLUMNS // 32, 32]) * tl.where(inside, scales, 0.0)[:, :, None]
        tile = tl.reshape(tile, [ROWS, COLUMNS])
    else:
        columns = column + tl.arange(0, COLUMNS)[None, :]
        inside &= columns < k
        at = (row + tl.arange(0, ROWS)[:, None]) * k + columns
        tile = elements_at(at, inside, packed, values, absmax, codes, book, offset, block_shift, group_shift)
        tile = tl.where(inside, tile, 0.0)
    return tile


@triton.jit
def by_tiles(
    x: Pointer, out: Pointer, starts: Pointer, m: Int, tiles: Int, bias: Pointer, packed: Pointer, codebook: Pointer,
    absmax: Pointer, codes: Pointer, book: Pointer, offset: Pointer, block_shift: Int, group_shift: Int,
    experts: Int, n: Width, k: Width, KIND: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, EXPERTS: tl.constexpr,
    TRANSPOSED: tl.constexpr, WHOLE_RUNS: tl.constexpr,
):  # fmt: skip
    """x·Wᵀ or x·W for any dtype and shape, from weights that are scaled and then rounded to the dtype of x.

    Each program makes WIDTH columns of the result, and sums STEP terms at a time. WHOLE_RUNS needs k % 32 == 0.
    """
    part, expert, first, left = _place(m, tiles, starts, experts, TOKENS, EXPERTS)
    if left <= 0:
        return
    depth, values = n if TRANSPOSED else k, code_values(codebook, KIND)
    origin, column = expert * n.to(tl.int64), part * WIDTH
    tokens, terms = tl.arange(0, TOKENS)[None, :], tl.arange(0, STEP)[:, None]
    x += (first + tokens) * depth + terms
    sums = tl.zeros([WIDTH, TOKENS], tl.float32)
    for done in range(0, depth, STEP):
        if TRANSPOSED:
            tile = _decoded_tile(
                origin + done, n - done, column, k, packed, values, absmax, codes, book, offset, block_shift,
                group_shift, STEP, WIDTH, WHOLE_RUNS,
            )  # fmt: skip
            weights = tl.trans(tile.to(out.dtype.element_ty))
        else:
            weights = _decoded_tile(
                origin + column, n - column, done, k, packed, values, absmax, codes, book, offset, block_shift,
                group_shift, WIDTH, STEP, WHOLE_RUNS,
            ).to(out.dtype.element_ty)  # fmt: skip
        inputs = tl.load(x + done, (tokens < left) & (terms < depth - done), 0.0)
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")
    _finish(sums, column + tl.arange(0, WIDTH), k if TRANSPOSED else n, bias, out, first, left)
