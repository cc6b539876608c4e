"""Launches the kernels of LLM.int8. No size may be zero. Pointers are integers, 0 for none."""

from math import nan
from typing import NamedTuple

import torch
from torch import Tensor, int32

from .gpu import Gpu
from .int8_plan import TILE, plan_dequantize, plan_product, plan_quantize
from .tensor_map import planes

# Up to this many codes share one allocation with the outlier list, which outlives the call.
_SHARED_ELEMENTS = 2**16


class OutlierList(NamedTuple):
    """Outlier columns as kernels pass them on: an int32 count, then that many ascending column numbers."""

    words: Tensor

    def columns(self) -> Tensor:
        """Waits for the GPU."""
        return self.words[1 : 1 + int(self.words[0])].long()


def _quantize(gpu: Gpu, x: Tensor, codes: int, scales: int, outliers: int, m: int, k: int, threshold: float) -> None:
    flag, quantize = plan_quantize(gpu, x.dtype, m, k)
    values, flags = x.data_ptr(), 0
    if flag and threshold:
        words = x.new_zeros(-(-k // 32), dtype=int32)
        flags = words.data_ptr()
        flag(values, flags, m, k, threshold)
    quantize(values, flags, codes, scales, outliers, m, k, threshold or nan, early=gpu.starts_early)


def quantize_rows(gpu: Gpu, x: Tensor, m: int, k: int, threshold: float) -> tuple[Tensor, Tensor, OutlierList | None]:
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    words = x.new_empty(1 + k, dtype=int32) if threshold else None
    _quantize(gpu, x, codes.data_ptr(), scales.data_ptr(), 0 if words is None else words.data_ptr(), m, k, threshold)
    return codes, scales, None if words is None else OutlierList(words)


def dequantize_rows(gpu: Gpu, codes: Tensor, scales: Tensor, m: int, k: int, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(codes.shape, dtype=dtype)
    plan_dequantize(gpu, dtype, m, k)(codes.data_ptr(), scales.data_ptr(), out.data_ptr(), k)
    return out


def _multiply(gpu: Gpu, out: Tensor, arguments: tuple[int, ...], readable_rows: int, after_quantize: bool) -> None:
    """`arguments` are a product's in the kernel table. The memory of the codes has room for `readable_rows`."""
    codes, _, x, outliers, weight, _, _, _, m, n, k = arguments
    launch, may_start_early, uses_maps, gather, capacity = plan_product(
        gpu, gpu.families, out.dtype, m, n, k, (codes | weight) % 16
    )
    early = after_quantize and may_start_early and gpu.starts_early
    if not uses_maps:
        launch(*arguments, early=early)
        return
    codes_map = gathered_map = planes(gpu.device, codes, readable_rows, k, TILE, TILE, 1)
    if gather and outliers:
        gathered = out.new_empty(m + n, capacity, dtype=int32)
        gather(x, weight, outliers, gathered.data_ptr(), m, n, k, capacity, early=early)
        gathered_map = planes(gpu.device, gathered.data_ptr(), m + n, 4 * capacity, TILE, TILE, 1)
    launch(codes_map, planes(gpu.device, weight, n, k, TILE, TILE, 1), gathered_map, capacity, *arguments, early=early)


def integer_product(gpu: Gpu, codes: Tensor, weight: Tensor, out: Tensor, m: int) -> None:
    _multiply(
        gpu, out, (codes.data_ptr(), 0, 0, 0, weight.data_ptr(), 0, 0, out.data_ptr(), m, *weight.shape), m, False
    )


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
    m = len(codes)
    out = codes.new_empty(m, len(weight), dtype=dtype)
    outliers = None if columns is None else torch.nn.functional.pad(columns.int(), (1, 0), value=len(columns))
    tensors = codes, row_scales, x, outliers, weight, weight_scales, bias, out
    pointers = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    _multiply(gpu, out, (*pointers, m, *weight.shape), m, False)
    return out


def linear(
    gpu: Gpu, x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, threshold: float, m: int
) -> tuple[Tensor, OutlierList | None]:
    n, k = weight.shape
    # The copy engine is slow to make up the missing rows of a tile.
    readable = m if m <= 32 else -(-m // TILE) * TILE
    # Sizes in words. The codes start at a multiple of 128 bytes.
    for_list, for_scales, for_codes = (k + 32) & -32, (m + 31) & -32, (readable * k + 3) // 4
    if readable * k <= _SHARED_ELEMENTS:
        words = x.new_empty(for_list + for_scales + for_codes, dtype=int32)
        outliers = words.data_ptr()
        scales = outliers + 4 * for_list
    else:
        words, scratch = x.new_empty(for_list, dtype=int32), x.new_empty(for_scales + for_codes, dtype=int32)
        outliers, scales = words.data_ptr(), scratch.data_ptr()
    codes = scales + 4 * for_scales
    if not threshold:
        outliers = 0
    *leading, _ = x.shape
    out = x.new_empty(*leading, n)
    _quantize(gpu, x, codes, scales, outliers, m, k, threshold)
    inputs = codes, scales, x.data_ptr(), outliers
    weights = weight.data_ptr(), weight_scales.data_ptr(), 0 if bias is None else bias.data_ptr()
    _multiply(gpu, out, (*inputs, *weights, out.data_ptr(), m, n, k), readable, True)
    return out, OutlierList(words) if threshold else None
