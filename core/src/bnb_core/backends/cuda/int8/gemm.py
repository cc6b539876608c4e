"""The LLM.int8 product by torch's GEMM, for many rows on a GPU without tensor cores for int8."""

from collections.abc import Callable

import torch
from torch import Tensor

from ....formats.weight8 import OutlierList, Weight8

# A strip of the weight's rows has at most this many dequantized weights, and this many sums.
_STRIP = 1 << 26


def operand_type(dtype: torch.dtype) -> torch.dtype:
    """Those GPUs have no bfloat16 arithmetic, and it could not tell all codes apart once they are scaled."""
    return dtype if dtype is torch.float16 else torch.float32


def _outlier_mask(outliers: OutlierList) -> Tensor:
    """Which columns are in the list, without waiting for the GPU."""
    count, columns = outliers.words[:1], outliers.words[1:]
    k = len(columns)
    every = torch.arange(k, device=count.device, dtype=columns.dtype)
    ascending = torch.where(every < count, columns, k)
    return torch.searchsorted(ascending, every, right=True) > torch.searchsorted(ascending, every)


@torch.no_grad()
def multiply(
    dequantize: Callable[[Weight8, torch.dtype], Tensor],
    x: Tensor,
    quantized: Weight8,
    outliers: OutlierList | None,
    weight: Weight8,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`quantized` and `outliers` are what became of x[m, k]. The result goes to out[m, n]."""
    dtype, (n, k) = operand_type(x.dtype), weight.codes.shape
    seen = dequantize(quantized, dtype)
    if outliers is not None:
        torch.where(_outlier_mask(outliers), x, seen, out=seen)
    shift = x.new_zeros(n) if bias is None else bias.view(n).to(x.dtype)
    # The weights get only the power of two in their scales, so they are exact. The rest goes on the sums.
    whole = weight.scales.view(n)
    rest = (2 * torch.frexp(whole / 127).mantissa).clamp_(min=1)
    scales, rows = whole / rest, max(8, _STRIP // max(k, len(x)) & -8)
    for first in range(0, n, rows):
        strip = slice(first, first + rows)
        dense = dequantize(Weight8(weight.codes[strip], scales[strip]), dtype)
        sums = torch.mm(seen, dense.t(), out=seen.new_empty(len(x), len(dense)))  # `out` keeps autocast away
        torch.addcmul(shift[strip], sums, rest[strip], out=out[:, strip])
