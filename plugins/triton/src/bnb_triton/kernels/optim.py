"""The steps of Adam and Lion, for many tensors at a launch.

They are found through a table of int64, which has `items` words for each of `COLUMNS`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from bnb_core.formats.optimizer_step import COUNTER_KEY, STATE_BLOCKSIZE

from .blocks import SEARCH_WORDS, is_finite, nearest, normalize
from .types import Float, Int, Long, Pointer

# "end" counts the tiles of an item and of all before it. The names after "step_offset" are those of `Addresses`.
COLUMNS = (
    "end", "size", "noise_id", "step_offset",
    "param", "grad", COUNTER_KEY, "state1", "state2", "absmax1", "absmax2", "qmap1", "qmap2",
)  # fmt: skip
_END, _SIZE, _NOISE_ID, _STEP_OFFSET, _PARAM, _GRAD, _COUNTER, _STATE, _, _ABSMAX, _, _BOOK, _ = map(
    tl.constexpr, range(len(COLUMNS))
)
_BLOCK = tl.constexpr(STATE_BLOCKSIZE)


@triton.jit
def count_step(table: Pointer, items: Int):
    """A program for each item advances its counter."""
    counter = tl.load(table + _COUNTER * items + tl.program_id(0)).to(tl.pointer_type(tl.int32))
    tl.store(counter, tl.load(counter) + 1)


@triton.jit
def _pointer(word, dtype: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(word).to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _absmax(row, items, first, size, TILE: tl.constexpr):
    blocks = first // _BLOCK + tl.arange(0, TILE // _BLOCK)
    return _pointer(row + _ABSMAX * items, tl.float32, False) + blocks, blocks * _BLOCK < size


@triton.jit
def _load_state(row, items, first, size, EIGHT_BIT: tl.constexpr, ALIGNED: tl.constexpr, TILE: tl.constexpr):
    """`row` points at this item's word in the table's first column for state 1, and in its second for state 2."""
    at = first + tl.arange(0, TILE)
    if EIGHT_BIT:
        codes = tl.load(_pointer(row + _STATE * items, tl.uint8, ALIGNED) + at, at < size, 0)
        values = tl.load(_pointer(row + _BOOK * items, tl.float32, False) + codes.to(tl.int32))
        absmax, exists = _absmax(row, items, first, size, TILE)
        scaled = tl.reshape(values, [TILE // _BLOCK, _BLOCK]) * tl.load(absmax, exists, 0.0)[:, None]
        state = tl.reshape(scaled, [TILE])
    else:
        state = tl.load(_pointer(row + _STATE * items, tl.float32, ALIGNED) + at, at < size, 0.0)
    return state


@triton.jit
def _store_state(
    state, row, items, first, size, search, EIGHT_BIT: tl.constexpr, ALIGNED: tl.constexpr, TILE: tl.constexpr
):
    at = first + tl.arange(0, TILE)
    if EIGHT_BIT:
        normalized, largest = normalize(tl.where(at < size, state, 0.0), _BLOCK)
        codes = nearest(normalized, search)
        # A negative value never rounds up to zero, so momentum keeps its direction.
        codes = tl.where(normalized < 0, tl.minimum(codes, tl.load(search)), codes)
        tl.store(_pointer(row + _STATE * items, tl.uint8, ALIGNED) + at, codes.to(tl.uint8), at < size)
        absmax, exists = _absmax(row, items, first, size, TILE)
        tl.store(absmax, largest, exists)
    else:
        tl.store(_pointer(row + _STATE * items, tl.float32, ALIGNED) + at, state, at < size)


@triton.jit
def _mix(x):
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def _one_minus_power(log_beta, t):
    """1 − betaᵗ, without the cancellation."""
    z = log_beta * t.to(tl.float32)
    series = -z * (1 + z / 2 * (1 + z / 3 * (1 + z / 4 * (1 + z / 5 * (1 + z / 6 * (1 + z / 7))))))
    return tl.where(z > -0.4, series, 1 - tl.exp(z))


@triton.jit
def _rounded_at_random(values, at, seed, noise_id, t):
    """The reference's `round_stochastically`, in float32."""
    key = _mix(_mix(_mix(seed.to(tl.uint32)) + noise_id.to(tl.uint32)) + t.to(tl.uint32))
    noise = _mix((at >> 1).to(tl.uint32) ^ key) >> (16 * (at & 1)).to(tl.uint32) & 0xFFFF
    rounded = ((values.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(values != values, values, rounded)


@triton.jit
def step(
    table: Pointer, items: Int, searches: Pointer, search_stride: Int, lr_pointer: Pointer, lr: Float, first_step: Long,
    gradient_scale: Float, coupled_decay: Float, decoupled_decay: Float, eps: Float,
    beta1: Float, gain1: Float, log_beta1: Float, beta2: Float, gain2: Float, log_beta2: Float,
    skip_zeros: Int, seed: Long,
    ADAM: tl.constexpr, DTYPE: tl.constexpr, AT_RANDOM: tl.constexpr, ALIGNED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program for each TILE elements of an item. ALIGNED promises that sizes and addresses are multiples of 16.

    8-bit state comes with `searches`, where item i has the search table of each codebook from `i * search_stride` on.
    A `log_beta` of -inf means no bias correction.
    """
    item, end = 0, items - 1
    while item < end:
        middle = (item + end) // 2
        is_later = tl.load(table + _END * items + middle) <= tl.program_id(0)
        item, end = tl.where(is_later, middle + 1, item), tl.where(is_later, end, middle)
    row = table + item
    size = tl.load(row + _SIZE * items)
    if ALIGNED:
        size = tl.multiple_of(size, 16)
    first = (tl.program_id(0) - tl.load(row + _END * items) + tl.cdiv(size, TILE)) * TILE
    counter = tl.load(row + _COUNTER * items)
    t = (
        first_step
        + tl.load(row + _STEP_OFFSET * items)
        + tl.load(counter.to(tl.pointer_type(tl.int32)), counter != 0, 0)
    )
    if lr_pointer is not None:
        lr = tl.load(lr_pointer)
    kept = 1 - lr * decoupled_decay

    EIGHT_BIT: tl.constexpr = searches is not None
    between: tl.constexpr = tl.float32 if AT_RANDOM else DTYPE
    at = first + tl.arange(0, TILE)
    params = _pointer(row + _PARAM * items, DTYPE, ALIGNED) + at
    stored = tl.load(params, at < size, 0.0)
    param = stored.to(tl.float32)
    gradient = tl.load(_pointer(row + _GRAD * items, DTYPE, ALIGNED) + at, at < size, 0.0).to(tl.float32)
    gradient *= gradient_scale
    g = tl.where(coupled_decay != 0, tl.fma(param, coupled_decay, gradient), gradient)
    skipped = (gradient == 0) & (skip_zeros != 0)
    still = skipped
    old_mean = _load_state(row, items, first, size, EIGHT_BIT, ALIGNED, TILE)
    mean = tl.fma(g, gain1, old_mean * beta1)
    if ADAM:
        old_square = _load_state(row + items, items, first, size, EIGHT_BIT, ALIGNED, TILE)
        square = tl.fma(g * gain2, g, old_square * beta2)
        root = tl.sqrt_rn(_one_minus_power(log_beta2, t))
        direction = mean * (root / _one_minus_power(log_beta1, t)) / (tl.sqrt_rn(square) + eps * root)
        moved = (param - lr * direction).to(between).to(tl.float32) * kept
        if EIGHT_BIT:
            # A square that is not finite would become its block's scale, and spoil the other elements.
            dropped = ~is_finite(gradient) | (tl.abs(square) == float("inf"))
            mean, square, still = tl.where(dropped, 0.0, mean), tl.where(dropped, 0.0, square), still | dropped
    else:
        direction = tl.where(mean > 0, 1.0, tl.where(mean < 0, -1.0, mean))
        moved = (param * kept).to(between).to(tl.float32) - lr * direction
        mean = tl.fma(g, gain2, old_mean * beta2)
    if AT_RANDOM:
        moved = _rounded_at_random(moved, at, seed, tl.load(row + _NOISE_ID * items), t)

    # Triton may have several threads load one element, so all must have read before any writes.
    tl.debug_barrier()
    tl.store(params, tl.where(still, stored, moved.to(DTYPE)), at < size)
    if EIGHT_BIT:
        searches += item * search_stride
    _store_state(tl.where(skipped, old_mean, mean), row, items, first, size, searches, EIGHT_BIT, ALIGNED, TILE)
    if ADAM:
        if EIGHT_BIT:
            searches += SEARCH_WORDS
        square = tl.where(skipped, old_square, square)
        _store_state(square, row + items, items, first, size, searches, EIGHT_BIT, ALIGNED, TILE)
