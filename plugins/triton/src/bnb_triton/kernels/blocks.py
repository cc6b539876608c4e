"""What the kernels of both block formats share. To get the reference's bits, compile without `enable_fp_fusion`."""

from __future__ import annotations

import triton
import triton.language as tl

from .types import Int, Pointer

# A codebook's search table has this many int32. The first is the highest code of a value below zero. Then come the 255
# boundaries between neighbouring values, as a binary tree in breadth-first order, and then the code of each leaf.
SEARCH_WORDS = tl.constexpr(512)


@triton.jit
def load_scales(blocks, mask, absmax, codes, group_shift):
    """The scales of some blocks as `Scales` stores them: a factor, and a code if they are nested."""
    if codes is None:
        factor, code = tl.load(absmax + blocks, mask, 0.0), 0
    else:
        factor, code = tl.load(absmax + (blocks >> group_shift), mask, 0.0), tl.load(codes + blocks, mask, 0)
    return factor, code


@triton.jit
def decode_scales(factor, code, book, offset):
    return factor if book is None else tl.load(book + code.to(tl.int32)) * factor + tl.load(offset)


@triton.jit
def scales_at(blocks, mask, absmax, codes, book, offset, group_shift):
    factor, code = load_scales(blocks, mask, absmax, codes, group_shift)
    return decode_scales(factor, code, book, offset)


@triton.jit
def look_up(table, indices):
    """`table[indices]`, for a vector that the program holds, and indices of any shape."""
    return tl.reshape(tl.gather(table, tl.reshape(indices.to(tl.int32), [indices.numel]), 0), indices.shape)


@triton.jit
def magnitude_bits(x):
    """Integers that order as the magnitudes of float32 do, with NaN highest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def is_finite(x):
    return magnitude_bits(x) < 0x7F800000


@triton.jit
def normalize(x, BLOCK: tl.constexpr):
    """A vector mapped into [-1, 1] block by block, and each block's absmax. It rounds as the reference's does."""
    blocks = tl.reshape(x, [x.numel // BLOCK, BLOCK])
    bits = tl.max(magnitude_bits(blocks), 1)
    absmax = bits.to(tl.float32, bitcast=True)
    lift = tl.where(bits < 0x00800000, 2.0**64, 1.0).to(tl.float32)
    usable = (bits > 0) & (bits < 0x7F800000)
    reciprocal = tl.div_rn(tl.full(lift.shape, 1.0, tl.float32), absmax * lift)
    scaled = (blocks + 0.0) * lift[:, None] * reciprocal[:, None]
    return tl.reshape(tl.where(usable[:, None], scaled, 0.0), x.shape), absmax


@triton.jit
def _ordered(x):
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def nearest(x, search):
    """The code of the entry nearest to each value, by a codebook's search table."""
    key = _ordered(x)
    node = tl.where(tl.load(search + 1) <= key, 3, 2)
    for _ in tl.static_range(7):
        node = 2 * node + (tl.load(search + node) <= key).to(tl.int32)
    return tl.load(search + node)


@triton.jit
def make_search(book: Pointer, books: Pointer, stride: Int, out: Pointer, PART: tl.constexpr):
    """Writes the search table of `book`, whose 256 values may have any order. A tie will go to the even rank.

    Without `book`, program (_, i, j) takes the one at address `books[i + j * stride]`, and writes table [i, j].
    Launch 256 / PART programs along the first axis.
    """
    if book is None:
        values = tl.load(books + tl.program_id(1) + tl.program_id(2) * stride).to(tl.pointer_type(tl.float32))
    else:
        values = book
    out += (tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)) * SEARCH_WORDS
    mine, every = tl.program_id(0) * PART + tl.arange(0, PART), tl.arange(0, 256)
    value, others = tl.load(values + mine) + 0.0, tl.load(values + every) + 0.0
    key, keys = _ordered(value)[:, None], _ordered(others)[None, :]
    before = (keys < key) | ((keys == key) & (every[None, :] < mine[:, None]))
    rank = tl.sum(before.to(tl.int32), 1)
    below = tl.max(tl.where(before, others[None, :], float("-inf")), 1)
    boundary = _ordered((below + value) * 0.5) + (rank & 1)
    last_negative = (tl.sum((others < 0).to(tl.int32), 0) - 1) & 255
    node = tl.where(rank > 0, (256 + rank) // tl.maximum(2 * (rank & -rank), 1), 0)
    tl.store(out + node, tl.where(rank > 0, boundary, last_negative))
    tl.store(out + 256 + rank, mine)
