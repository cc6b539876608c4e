"""Launches the kernels of LLM.int8. No size may be zero. Pointers are integers, 0 for none."""

from collections.abc import Callable
from math import nan

import torch
from torch import Tensor, int32

from ....formats.sizes import ceil_div
from ....formats.weight8 import OutlierList as OutlierList
from ..runtime.gpu import Gpu
from ..runtime.launcher import address
from ..runtime.tensor_map import planes
from .plan import TILE, plan_dequantize, plan_product, plan_quantize

# Up to this many codes share one allocation with the outlier list, which outlives the call.
_SHARED_ELEMENTS = 2**16


Linear = Callable[[Tensor], tuple[Tensor, OutlierList | None]]


def _quantizer(
    gpu: Gpu, dtype: torch.dtype, m: int, k: int, threshold: float
) -> Callable[[Tensor, int, int, int], None]:
    """A function of the input, and of where its codes, its scales and its outliers go."""
    flag, plan = plan_quantize(gpu, dtype, m, k)
    quantize = plan.bind(..., ..., ..., ..., ..., m, k, threshold or nan, early=gpu.starts_early)
    if not (flag and threshold):
        return lambda x, codes, scales, outliers: quantize(x.data_ptr(), 0, codes, scales, outliers)
    mark = flag.bind(..., ..., m, k, threshold)

    def mark_and_quantize(x: Tensor, codes: int, scales: int, outliers: int) -> None:
        flags = x.new_zeros(ceil_div(k, 32), dtype=int32)
        mark(x.data_ptr(), flags.data_ptr())
        quantize(x.data_ptr(), flags.data_ptr(), codes, scales, outliers)

    return mark_and_quantize


def quantize_rows(gpu: Gpu, x: Tensor, m: int, k: int, threshold: float) -> tuple[Tensor, Tensor, OutlierList | None]:
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    words = x.new_empty(1 + k, dtype=int32) if threshold else None
    _quantizer(gpu, x.dtype, m, k, threshold)(x, codes.data_ptr(), scales.data_ptr(), address(words))
    return codes, scales, None if words is None else OutlierList(words)


def dequantize_rows(gpu: Gpu, codes: Tensor, scales: Tensor, m: int, k: int, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(codes.shape, dtype=dtype)
    kernel, geometry = plan_dequantize(gpu, dtype, m, k)
    kernel(*geometry, codes.data_ptr(), scales.data_ptr(), out.data_ptr(), k)
    return out


def _multiplier(
    gpu: Gpu,
    dtype: torch.dtype,
    m: int,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    *,
    misalignment: int,
    readable_rows: int,
    after_quantize: bool,
) -> Callable[[int, int, int, int, int], None]:
    """A function of where the codes, their scales, the input, its outliers and the result are.

    `misalignment` is that of the codes, whose memory has room for `readable_rows`.
    """
    (n, k), weight_at, device = weight.shape, weight.data_ptr(), weight.device
    plan = plan_product(gpu, dtype, m, n, k, (misalignment | weight_at) % 16)
    early, capacity = after_quantize and plan.may_start_early and gpu.starts_early, plan.capacity
    arguments = ..., ..., ..., ..., weight_at, address(weight_scales), address(bias), ..., m, n, k
    if not plan.uses_maps:
        return plan.launch.bind(*arguments, early=early)

    def tiles(rows: int, row_bytes: int, at: int) -> bytes:
        return planes(gpu.device, rows, row_bytes, TILE, TILE, 1, at)

    launch = plan.launch.bind(..., tiles(n, k, weight_at), ..., capacity, *arguments, early=early)
    gather = plan.gather and plan.gather.bind(..., weight_at, ..., ..., m, n, k, capacity, early=early)

    def by_maps(codes: int, scales: int, x: int, outliers: int, out: int) -> None:
        codes_map = gathered_map = tiles(readable_rows, k, codes)
        if gather and outliers:
            gathered = torch.empty(m + n, capacity, dtype=int32, device=device)
            gather(x, outliers, gathered.data_ptr())
            gathered_map = tiles(m + n, 4 * capacity, gathered.data_ptr())
        launch(codes_map, gathered_map, codes, scales, x, outliers, out)

    return by_maps


def _multiply(
    gpu: Gpu,
    m: int,
    inputs: tuple[Tensor | None, ...],
    weights: tuple[Tensor, Tensor | None, Tensor | None],
    out: Tensor,
) -> None:
    """`inputs` are the codes, their scales, the unquantized input and its outliers."""
    codes, scales, x, outliers = map(address, inputs)
    multiply = _multiplier(gpu, out.dtype, m, *weights, misalignment=codes, readable_rows=m, after_quantize=False)
    multiply(codes, scales, x, outliers, out.data_ptr())


def integer_product(gpu: Gpu, codes: Tensor, weight: Tensor, out: Tensor, m: int) -> None:
    _multiply(gpu, m, (codes, None, None, None), (weight, None, None), out)


def product(
    gpu: Gpu,
    codes: Tensor,
    row_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    x: Tensor | None,
    columns: Tensor | None,
) -> Tensor:
    out = codes.new_empty(len(codes), len(weight), dtype=dtype)
    outliers = None if columns is None else torch.nn.functional.pad(columns.int(), (1, 0), value=len(columns))
    _multiply(gpu, len(codes), (codes, row_scales, x, outliers), (weight, weight_scales, bias), out)
    return out


def prepare_linear(
    gpu: Gpu, x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, threshold: float, m: int
) -> Linear:
    """The layer's product for any contiguous input of this shape and dtype. It holds addresses, not tensors."""
    n, k = weight.shape
    shape = *x.shape[:-1], n
    # The copy engine is slow to make up the missing rows of a tile.
    readable = m if m <= 32 else ceil_div(m, TILE) * TILE
    # Sizes in words. The codes start at a multiple of 128 bytes.
    for_list, for_scales, for_codes = (k + 32) & -32, (m + 31) & -32, (readable * k + 3) // 4
    quantize = _quantizer(gpu, x.dtype, m, k, threshold)
    multiply = _multiplier(
        gpu, x.dtype, m, weight, weight_scales, bias, misalignment=0, readable_rows=readable, after_quantize=True
    )

    def linear(x: Tensor) -> tuple[Tensor, OutlierList | None]:
        if readable * k <= _SHARED_ELEMENTS:
            words = x.new_empty(for_list + for_scales + for_codes, dtype=int32)
            scales = words.data_ptr() + 4 * for_list
        else:
            words, scratch = x.new_empty(for_list, dtype=int32), x.new_empty(for_scales + for_codes, dtype=int32)
            scales = scratch.data_ptr()
        codes, outliers, out = scales + 4 * for_scales, words.data_ptr() if threshold else 0, x.new_empty(*shape)
        quantize(x, codes, scales, outliers)
        multiply(codes, scales, x.data_ptr(), outliers, out.data_ptr())
        return out, OutlierList(words) if threshold else None

    return linear
