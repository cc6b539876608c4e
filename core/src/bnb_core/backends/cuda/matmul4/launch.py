"""Launches the product of activations and 4-bit weights."""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ....formats.scales import Scales
from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4 import GENERAL_THREADS, GENERAL_TOKENS, HOPPER, PORTABLE, SUM_THREADS
from ..codec import BOOKS, dequantize_4bit, scale_arguments
from ..runtime.gpu import TYPE_NAMES, Gpu
from ..runtime.launcher import address
from ..runtime.tensor_map import planes
from .cost import beats_gemm, choose
from .plan import Limits, Plan, Problem

# Tensor cores see the book times this factor. FP4 is then exact in 16 bits, and NF4's worst entry
# is off by 0.16% in bfloat16 instead of 0.31%.
_GAINS = {"nf4": 0.5944, "fp4": 0.75}
# Above these many tokens, dequantizing once and using torch's GEMM is faster. Above `_CLOSE_TOKENS` it may be.
_CLOSE_TOKENS = 256
_MOST_TOKENS = {(HOPPER, 64): 2048, (PORTABLE, 64): 192, (PORTABLE, 32): 128}  # by family and granule
_MOST_GENERAL_TOKENS = 8
# The dequantized copy is made this many weights at a time.
_STRIP = 1 << 28

# The kernel arguments from `m` to `experts`.
_Weights = tuple[int, int, int, int, int, int, int, int, int, bytes, int, int, int]


class Product(Protocol):
    """A prepared product. It holds addresses, not tensors, so it is right for as long as the same weights lie
    there, and for any contiguous input with the shape, dtype and alignment of the one it was prepared for."""

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """`out` must be contiguous and 8-byte aligned."""


def limits_of(gpu: Gpu) -> Limits:
    return Limits(gpu.families, gpu.multiprocessors, gpu.shared_per_block, gpu.shared_per_multiprocessor)


@functools.lru_cache(maxsize=4096)
def _plan(gpu: Gpu, m: int, n: int, k: int, blocksize: int, experts: int, has_gemm: bool = True) -> Plan | None:
    """None if no tensor-core kernel serves, or if the caller `has_gemm` and that is quicker."""
    granule = 32 if (k | blocksize) % 64 else 64
    if k % granule or not 0 < experts * n * k < granule << 31:
        return None
    if experts > 1:
        # Routing is uneven, so leave room for more than an expert's share. Any one may get every token.
        busy = min(experts, m)
        tokens = m if m <= 8 else max(8, ceil_div(3 * m, 2 * busy))
        plan = choose(Problem(tokens, n, k, granule, busy), limits_of(gpu))
        return plan if plan and (plan.splits == 1 or m * n < 1 << 31) else None
    if not has_gemm:
        return choose(Problem(m, n, k, granule), limits_of(gpu))
    families = frozenset(family for family in gpu.families if m <= _MOST_TOKENS.get((family, granule), 0))
    problem, limits = Problem(m, n, k, granule), limits_of(gpu)._replace(families=families)
    plan = choose(problem, limits)
    return plan if plan and (m <= _CLOSE_TOKENS or beats_gemm(plan, problem, limits)) else None


def prepare(
    gpu: Gpu,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    n: int,
    k: int,
    quant_type: str,
    bias: Tensor | None,
    book: Tensor | None = None,
    starts: Tensor | None = None,
) -> Product | None:
    """The kernel that computes x @ W.T + bias from the stored format, or None if dequantizing first is faster.

    W is [n, k], and `book` replaces the values of `quant_type`. With `starts`, W is [experts, n, k], and
    the rows of x from `starts[e - 1]` on go to expert e.
    """
    shape, m = (*x.shape[:-1], n), math.prod(x.shape[:-1])
    if not m * n:
        return lambda x, out=None: x.new_empty(shape)
    dtype, packed_at = TYPE_NAMES[x.dtype], packed.data_ptr()
    bias_at, book_at, starts_at = map(address, (bias, book, starts))
    experts = 1 if starts is None else starts.numel() + 1
    weights = m, n, k, *scale_arguments(scales), BOOKS[quant_type], book_at, starts_at, experts

    unfit = dtype == "f32" or (x.data_ptr() | packed_at) % 16
    if plan := None if unfit else _plan(gpu, m, n, k, scales.blocksize, experts, book is None):
        return _tiled(gpu, plan, dtype, shape, packed_at, bias_at, weights, _GAINS[quant_type])
    if m > _MOST_GENERAL_TOKENS * experts and book is None:
        return None
    tokens = GENERAL_TOKENS[m > experts]
    grid = ceil_div(n, GENERAL_THREADS // 32) * _token_tiles(m, tokens, experts), 1, 1
    kernel = gpu.kernel(f"matmul4_general_{dtype}_{tokens}")
    launch = kernel.bind(grid, GENERAL_THREADS, 0, ..., packed_at, bias_at, ..., *weights)

    def general(x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(*shape) if out is None else out
        launch(x.data_ptr(), out.data_ptr())
        return out

    return general


def _token_tiles(m: int, tokens: int, experts: int) -> int:
    return ceil_div(m, tokens) if experts == 1 else min(m, m // tokens + experts)


def _tiled(
    gpu: Gpu, plan: Plan, dtype: str, shape: tuple[int, ...], packed: int, bias: int, weights: _Weights, gain: float
) -> Product:
    (m, n, k), experts = weights[:3], weights[-1]
    (function, tokens, granule, warp_rows, _), splits, early = plan.tiling, plan.splits, gpu.starts_early
    kernel = gpu.kernel(f"{function}_{dtype}_{tokens}_{granule}_{warp_rows}")
    launch = (_token_tiles(m, tokens, experts), plan.groups, splits), plan.threads, plan.shared_bytes
    constants = *weights, gain, plan.geometry

    # Hopper's kernels take tensor maps where the portable ones take addresses.
    operand: int | bytes = packed
    locate: Callable[[int], int | bytes] = int
    if function != PORTABLE:
        operand = planes(gpu.device, experts * n, k // 2, 64, plan.rows, plan.k_warps, packed)
        locate = functools.partial(planes, gpu.device, m, 2 * k, 128, plan.stored_tokens, 2 * plan.k_warps)

    if splits == 1:
        multiply = kernel.bind(*launch, ..., operand, bias, ..., 0, *constants, early=early)

        def whole(x: Tensor, out: Tensor | None = None) -> Tensor:
            out = x.new_empty(*shape) if out is None else out
            multiply(locate(x.data_ptr()), out.data_ptr())
            return out

        return whole

    multiply = kernel.bind(*launch, ..., operand, 0, 0, ..., *constants, early=early)
    add_launch = (ceil_div(m * n, 4 * SUM_THREADS), 1, 1), SUM_THREADS, 0
    add = gpu.kernel(f"sum_partials_{dtype}").bind(*add_launch, ..., bias, ..., splits, m * n, n, early=early)

    def split(x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(*shape) if out is None else out
        partials = x.new_empty(splits * m * n, dtype=torch.float32)
        multiply(locate(x.data_ptr()), partials.data_ptr())
        add(partials.data_ptr(), out.data_ptr())
        return out

    return split


@torch.no_grad()
def by_gemm(
    gpu: Gpu, x: Tensor, packed: Tensor, scales: Scales, n: int, k: int, quant_type: str, bias: Tensor | None
) -> Tensor:
    """Dequantize, and multiply by torch's GEMM."""
    out = x.new_empty((*x.shape[:-1], n))
    y = out.view(-1, n)
    x = x.view(y.shape[0], k)
    # Strips are alike, and start on a multiple of 8 elements.
    rows = min(n, 256 * ceil_div(ceil_div(n, max(1, ceil_div(n * k, _STRIP))), 256))
    strip = x.new_empty((rows, k))
    for first in range(0, n, rows):
        weight, columns = strip[: n - first], y[:, first : first + rows]
        dequantize_4bit(gpu, packed, scales, quant_type, weight, first * k)
        if bias is None:
            torch.mm(x, weight.t(), out=columns)
        else:
            torch.addmm(bias.view(-1)[first : first + rows], x, weight.t(), out=columns)
    return out
