"""Launches the product of activations and 4-bit weights."""

import functools

import torch
from torch import Tensor

from ..plugins.table.matmul4 import GENERAL_THREADS, GENERAL_TOKENS, HOPPER, PORTABLE, SUM_THREADS
from ..scales import Scales
from . import tensor_map
from .codec import BOOKS, dequantize_4bit, scale_arguments
from .gpu import TYPE_NAMES, Gpu
from .matmul4_cost import choose
from .matmul4_plan import Limits, Plan, Problem, ceil_div

# Tensor cores see the book times this factor. FP4 is then exact in 16 bits, and NF4's worst entry
# is off by 0.16% in bfloat16 instead of 0.31%.
_GAINS = {"nf4": 0.5944, "fp4": 0.75}
# Above these many tokens, dequantizing once and using torch's GEMM is faster.
_MOST_TOKENS = {HOPPER: 512, PORTABLE: 256}
_MOST_GENERAL_TOKENS = 8
# The dequantized copy is made this many weights at a time.
_STRIP = 1 << 28


def limits_of(gpu: Gpu) -> Limits:
    return Limits(gpu.families, gpu.multiprocessors, gpu.shared_per_block, gpu.shared_per_multiprocessor)


@functools.lru_cache(maxsize=4096)
def _plan(gpu: Gpu, m: int, n: int, k: int, blocksize: int, experts: int) -> Plan | None:
    granule = 32 if (k | blocksize) % 64 else 64
    if k % granule or not 0 < experts * n * k < granule << 31:
        return None
    if experts > 1:
        # Routing is uneven, so leave room for more than an expert's share. Any one may get every token.
        busy = min(experts, m)
        tokens = m if m <= 8 else max(8, ceil_div(3 * m, 2 * busy))
        plan = choose(Problem(tokens, n, k, granule, busy), limits_of(gpu))
        return plan if plan and (plan.splits == 1 or m * n < 1 << 31) else None
    plan = choose(Problem(m, n, k, granule), limits_of(gpu)) if m <= _MOST_TOKENS[HOPPER] else None
    return plan if plan and m <= _MOST_TOKENS[plan.tiling.family] else None


def linear_4bit(
    gpu: Gpu,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    n: int,
    k: int,
    quant_type: str,
    bias: Tensor | None,
    book: Tensor | None = None,
) -> Tensor:
    """x @ W.T + bias, for W[n, k]. `book` replaces the values of `quant_type`."""
    out = x.new_empty((*x.shape[:-1], n))
    if not (count := out.numel()):
        return out
    m = count // n
    if not _launch(gpu, x, packed, scales, m, n, k, quant_type, bias, book, 0, 1, out):
        _by_gemm(gpu, x.view(m, k), packed, scales, quant_type, bias, out.view(m, n))
    return out


def grouped_4bit(
    gpu: Gpu, x: Tensor, packed: Tensor, scales: Scales, n: int, quant_type: str, starts: Tensor
) -> Tensor | None:
    """Multiply the rows of x[m, k] from `starts[e - 1]` on by W[e].T, for W[experts, n, k].

    Returns None where that would be slower than dequantizing each expert.
    """
    m, k = x.shape
    out, grouping = x.new_empty((m, n)), (starts.data_ptr(), starts.numel() + 1)
    if m and n and not _launch(gpu, x, packed, scales, m, n, k, quant_type, None, None, *grouping, out):
        return None
    return out


def _token_tiles(m: int, tokens: int, experts: int) -> int:
    return -(-m // tokens) if experts == 1 else min(m, m // tokens + experts)


def _launch(
    gpu: Gpu,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    m: int,
    n: int,
    k: int,
    quant_type: str,
    bias: Tensor | None,
    book: Tensor | None,
    starts: int,
    experts: int,
    out: Tensor,
) -> bool:
    """Run the kernel that reads the stored format best, unless dequantizing first is faster. Returns whether it did."""
    dtype, x_at, packed_at, out_at = TYPE_NAMES[x.dtype], x.data_ptr(), packed.data_ptr(), out.data_ptr()
    bias_at = 0 if bias is None else bias.data_ptr()
    book_at = 0 if book is None else book.data_ptr()
    weights = m, n, k, *scale_arguments(scales), BOOKS[quant_type], book_at, starts, experts

    plan = None if dtype == "f32" or (x_at | packed_at) % 16 else _plan(gpu, m, n, k, scales.blocksize, experts)
    if plan is None:
        if m > _MOST_GENERAL_TOKENS * experts and book is None:
            return False
        tokens = GENERAL_TOKENS[m > experts]
        grid = ceil_div(n, GENERAL_THREADS // 32) * _token_tiles(m, tokens, experts), 1, 1
        launch = gpu.kernel(f"matmul4_general_{dtype}_{tokens}")
        launch(grid, GENERAL_THREADS, 0, x_at, packed_at, bias_at, out_at, *weights)
        return True

    (function, tokens, granule, _), groups, splits, threads, shared_bytes, geometry, rows, stored, _, k_warps, _ = plan
    operands: tuple[int, int] | tuple[bytes, bytes] = x_at, packed_at
    if function != PORTABLE:
        operands = (
            tensor_map.planes(gpu.device, x_at, m, 2 * k, 128, stored, 2 * k_warps),
            tensor_map.planes(gpu.device, packed_at, experts * n, k // 2, 64, rows, k_warps),
        )
    partials = out.new_empty(splits * m * n, dtype=torch.float32) if splits > 1 else None
    partials_at, early = 0 if partials is None else partials.data_ptr(), gpu.starts_early
    arguments = *operands, bias_at, out_at, partials_at, *weights, _GAINS[quant_type], geometry
    launch = gpu.kernel(f"{function}_{dtype}_{tokens}_{granule}")
    launch((_token_tiles(m, tokens, experts), groups, splits), threads, shared_bytes, *arguments, early=early)
    if partials is not None:
        grid = ceil_div(m * n, 4 * SUM_THREADS), 1, 1
        launch = gpu.kernel(f"sum_partials_{dtype}")
        launch(grid, SUM_THREADS, 0, partials_at, bias_at, out_at, splits, m * n, n, early=early)
    return True


@torch.no_grad()
def _by_gemm(
    gpu: Gpu, x: Tensor, packed: Tensor, scales: Scales, quant_type: str, bias: Tensor | None, out: Tensor
) -> None:
    n, k = out.shape[1], x.shape[1]
    # Strips are alike, and start on a multiple of 8 elements.
    rows = min(n, 256 * ceil_div(ceil_div(n, max(1, ceil_div(n * k, _STRIP))), 256))
    strip = x.new_empty((rows, k))
    for first in range(0, n, rows):
        weight, columns = strip[: n - first], out[:, first : first + rows]
        dequantize_4bit(gpu, packed, scales, quant_type, weight, first * k)
        if bias is None:
            torch.mm(x, weight.t(), out=columns)
        else:
            torch.addmm(bias.view(-1)[first : first + rows], x, weight.t(), out=columns)
