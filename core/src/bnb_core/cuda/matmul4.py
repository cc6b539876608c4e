"""Launches the product of activations and 4-bit weights."""

import functools

import torch
from torch import Tensor

from ..plugins.table.matmul4 import GENERAL_THREADS, GENERAL_TOKENS, PORTABLE, SUM_THREADS
from ..scales import Scales
from . import tensor_map
from .codec import BOOKS, dequantize_4bit, scale_arguments
from .gpu import TYPE_NAMES, Gpu
from .matmul4_plan import Limits, Plan, Problem, candidates, ceil_div

# Tensor cores see the book times this factor. FP4 is then exact in 16 bits, and NF4's worst entry
# is off by 0.16% in bfloat16 instead of 0.31%.
_GAINS = {"nf4": 0.5944, "fp4": 0.75}
# Above these many tokens, dequantizing once and using torch's GEMM is faster.
_MOST_GENERAL_TOKENS = 8
_MOST_TILED_TOKENS = 128
# The dequantized copy is made this many weights at a time.
_STRIP = 1 << 28


@functools.lru_cache(maxsize=4096)
def _plan(gpu: Gpu, families: frozenset[str], m: int, n: int, k: int, granule: int) -> Plan | None:
    limits = Limits(families, gpu.multiprocessors, gpu.shared_per_block, gpu.shared_per_multiprocessor)
    return min(
        candidates(Problem(m, n, k, granule), limits),
        key=lambda p: (p.grid[0] * p.grid[2], p.grid[1], -p.threads),
        default=None,
    )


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
    x_pointer, packed_pointer = x.data_ptr(), packed.data_ptr()
    plan = None
    if k and not k % 32 and m <= _MOST_TILED_TOKENS and x.itemsize == 2 and not (x_pointer | packed_pointer) % 16:
        plan = _plan(gpu, gpu.families, m, n, k, 32 if (k | scales.blocksize) % 64 else 64)
    if plan is None and m > _MOST_GENERAL_TOKENS and book is None:
        _by_gemm(gpu, x.view(m, k), packed, scales, quant_type, bias, out.view(m, n))
        return out

    bias_pointer = 0 if bias is None else bias.data_ptr()
    weights = m, n, k, *scale_arguments(scales), BOOKS[quant_type], 0 if book is None else book.data_ptr()
    if plan is None:
        tokens = GENERAL_TOKENS[m > 1]
        grid = ceil_div(n, GENERAL_THREADS // 32), ceil_div(m, tokens), 1
        launch = gpu.kernel(f"matmul4_general_{TYPE_NAMES[x.dtype]}_{tokens}")
        launch(grid, GENERAL_THREADS, 0, x_pointer, packed_pointer, bias_pointer, out.data_ptr(), *weights)
    else:
        run_plan(gpu, plan, x_pointer, packed_pointer, bias_pointer, out, weights, _GAINS[quant_type])
    return out


def run_plan(
    gpu: Gpu,
    plan: Plan,
    x: int,
    packed: int,
    bias: int,
    out: Tensor,
    weights: tuple[int, int, int, int, int, int, int, int, int, bytes, int],
    gain: float,
) -> None:
    (function, tokens, granule, _), grid, threads, shared_bytes, geometry, rows, stored_tokens, k_warps, *_ = plan
    m, n, k = weights[:3]
    operands: tuple[int, int] | tuple[bytes, bytes] = x, packed
    if function != PORTABLE:
        operands = (
            tensor_map.planes(gpu.device, x, m, 2 * k, 128, stored_tokens, 2 * k_warps),
            tensor_map.planes(gpu.device, packed, n, k // 2, 64, rows, k_warps),
        )
    dtype, early, splits = TYPE_NAMES[out.dtype], gpu.starts_early, grid[2]
    partials = out.new_empty(splits * m * n, dtype=torch.float32) if splits > 1 else None
    targets = out.data_ptr(), 0 if partials is None else partials.data_ptr()
    launch = gpu.kernel(f"{function}_{dtype}_{tokens}_{granule}")
    launch(grid, threads, shared_bytes, *operands, bias, *targets, *weights, gain, geometry, early=early)
    if partials is not None:
        launch = gpu.kernel(f"sum_partials_{dtype}")
        grid = ceil_div(m * n, 4 * SUM_THREADS), 1, 1
        launch(grid, SUM_THREADS, 0, targets[1], bias, targets[0], splits, m * n, n, early=early)


def _by_gemm(
    gpu: Gpu, x: Tensor, packed: Tensor, scales: Scales, quant_type: str, bias: Tensor | None, out: Tensor
) -> None:
    n, k = out.shape[1], x.shape[1]
    # Strips are alike, and start on a multiple of 8 elements.
    rows = min(n, 256 * ceil_div(ceil_div(n, max(1, ceil_div(n * k, _STRIP))), 256))
    strip = x.new_empty((rows, k))
    for first in range(0, n, rows):
        weight, columns = strip[: n - first], slice(first, first + rows)
        dequantize_4bit(gpu, packed, scales, quant_type, weight, first * k)
        if bias is None:
            torch.mm(x, weight.t(), out=out[:, columns])
        else:
            torch.addmm(bias[columns], x, weight.t(), out=out[:, columns])
