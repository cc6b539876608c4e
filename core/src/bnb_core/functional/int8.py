"""The steps of LLM.int8, one function each."""

import torch
from torch import Tensor

from ..ops import int8 as ops
from ..ops.checks import check_choice, copy_into


def int8_vectorwise_quant(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """Quantize each row of `A` to int8, against its largest magnitude.

    Returns the codes, the float32 scales and the outlier columns. With a `threshold`, elements of
    at least that magnitude are left out of the scales, and the columns that hold one get zero
    codes and are listed in ascending order. Without, the list is None.
    """
    return ops.int8_vectorwise_quant(A, threshold)


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    """Decode the int8 rows `A`, whose scales are `stats`, to float32."""
    return ops.int8_vectorwise_dequant(A, stats)


def int8_double_quant(
    A: Tensor,
    col_stats: Tensor | None = None,
    row_stats: Tensor | None = None,
    out_col: Tensor | None = None,
    out_row: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Quantize `A` by rows and by columns.

    Returns row codes, column codes, row scales, column scales and outlier columns. The column
    codes are zero only at the outliers themselves. The optional tensors receive their results.
    """
    by_row, by_column, row_scales, column_scales, columns = ops.int8_double_quant(A, threshold)
    return (
        copy_into("out_row", out_row, by_row),
        copy_into("out_col", out_col, by_column),
        copy_into("row_stats", row_stats, row_scales),
        copy_into("col_stats", col_stats, column_scales),
        columns,
    )


def int8_linear_matmul(A: Tensor, B: Tensor, out: Tensor | None = None, dtype: torch.dtype = torch.int32) -> Tensor:
    """A·Bᵀ for int8 codes, in int32."""
    check_choice("dtype", dtype, (torch.int32,))
    if out is None:
        return ops.int8_linear_matmul(A, B)
    ops.int8_linear_matmul_out(A, B, out)
    return out


def int8_mm_dequant(
    A: Tensor, row_stats: Tensor, col_stats: Tensor, out: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Scale the int32 product `A` by the scales of its two factors and add `bias`, in float16 or the dtype of `out`."""
    return copy_into("out", out, ops.int8_mm_dequant(A, row_stats, col_stats, None if out is None else out.dtype, bias))
