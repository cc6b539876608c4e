"""LLM.int8 in plain PyTorch. Every tensor argument but the scales and the bias is a matrix."""

import torch
from torch import Tensor

from ..._torch.autocast import without_autocast
from ..._torch.private import int_mm

# How many products of two codes can be summed exactly, in int32 and in float32.
_EXACT_IN_INT32 = 2**16
_EXACT_IN_FLOAT32 = 2**10


def _encode(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Codes and scales along `dim`, for float32 input. A scale that is zero or not finite gives zero codes."""
    scales = x.abs().amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True)
    lift = torch.where(scales < 2.0**-100, 2.0**64, 1.0).float()  # keeps 127 / scale finite
    factor = torch.full_like(scales, 127) / (scales * lift)
    return (x * lift).mul_(factor).nan_to_num_(0).round_().to(torch.int8), scales.squeeze(dim)


def quantize_rows(x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, row scales, and the columns that hold an outlier, whose codes are zero."""
    x = x.float()
    if not threshold:
        return *_encode(x, 1), None
    is_outlier = x.abs() >= threshold
    codes, scales = _encode(x.masked_fill(is_outlier, 0), 1)
    columns = is_outlier.any(0).nonzero().flatten()
    return codes.index_fill_(1, columns, 0), scales, columns


def quantize_columns(x: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Codes and column scales. Only the outliers themselves become zero."""
    x = x.float()
    return _encode(x.masked_fill(x.abs() >= threshold, 0) if threshold else x, 0)


def dequantize_rows(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scales[:, None]).mul_(1 / 127).to(dtype)


def _float_product(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ in float32, whatever autocast is set to."""
    with without_autocast(a):
        return a.float() @ b.float().T


def integer_product(a: Tensor, b: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """a·bᵀ for int8 matrices: exact partial sums, added up in `dtype`."""
    native = int_mm and a.is_cpu and min(*a.shape, *b.shape) > 0 and a.shape[1] > 1
    width = _EXACT_IN_INT32 if native else _EXACT_IN_FLOAT32
    first, *rest = zip(a.split(width, 1), b.split(width, 1), strict=True)

    def part(a: Tensor, b: Tensor) -> Tensor:
        return (int_mm(a.contiguous(), b.contiguous().T) if native and int_mm else _float_product(a, b)).to(dtype)

    return sum((part(*pair) for pair in rest), part(*first))


def rescale(
    sums: Tensor,
    row_scales: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    outlier_sums: Tensor | None = None,
) -> Tensor:
    """Turn sums over products of codes into values. `outlier_sums` are over inputs times weight codes."""
    y = sums * (row_scales[:, None] / 127)
    if outlier_sums is not None:
        y += outlier_sums
    y *= weight_scales / 127
    return (y if bias is None else y.add_(bias)).to(dtype)


def product(
    codes: Tensor,
    row_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    x: Tensor | None = None,
    columns: Tensor | None = None,
) -> Tensor:
    """The scaled product of two code matrices, plus that of the outlier `columns` of `x`, plus the bias."""
    outlier_sums = None
    if x is not None and columns is not None and len(columns):
        outlier_sums = _float_product(x[:, columns], weight[:, columns])
    return rescale(integer_product(codes, weight, torch.float32), row_scales, weight_scales, bias, dtype, outlier_sums)
