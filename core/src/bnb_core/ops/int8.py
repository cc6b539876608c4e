"""The steps of LLM.int8 as operators. Inputs may have any leading dimensions, which count as rows."""

import math

import torch
from torch import Tensor

from .._released.paths import keep_old_names
from ..backends import backend_for
from ..backends.reference import int8 as reference
from ..formats.weight8 import OutlierList as OutlierList
from ..formats.weight8 import Weight8
from .checks import FLOATS, check_choice, check_device, check_out, checked, contiguous_output
from .library import operator

# Kernels number rows in 32 bits, and each of 32 lanes sums its share of a row in int32.
MAX_ROWS = 2**30
_MAX_WIDTH = 2**22 - 512


def _matrix_shape(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> tuple[int, int]:
    """Check a tensor whose last dimension is a row, and return the number of rows and their width."""
    check_choice(f"The dtype of {name}", tensor.dtype, dtypes)
    if not tensor.dim():
        raise ValueError(f"{name} must have at least one dimension, but it is a scalar")
    *leading, width = tensor.shape
    rows = math.prod(leading)
    if rows > MAX_ROWS or width > _MAX_WIDTH:
        raise ValueError(
            f"{name} has {rows} rows of {width} elements, but int8 operations take at most "
            f"{MAX_ROWS} rows of {_MAX_WIDTH}; split it"
        )
    return rows, width


def _checked_weight(weight: Tensor, width: int, device: torch.device) -> Tensor:
    shape = weight.shape
    if weight.dtype is not torch.int8 or len(shape) != 2 or shape[1] != width or shape[0] > MAX_ROWS:
        raise ValueError(
            f"The weight must be an int8 matrix whose rows are as long as the input's ({width}), "
            f"but it has shape {tuple(shape)} and dtype {weight.dtype}"
        )
    check_device("The weight", weight, device)
    return weight.contiguous()


def _checked_scales(name: str, scales: Tensor, rows: int, device: torch.device) -> Tensor:
    scales = checked(name, scales, torch.float32, rows, device)
    return scales if scales.dim() == 1 else scales.view(rows)


def _checked_bias(bias: Tensor | None, dtype: torch.dtype, n: int, device: torch.device) -> Tensor | None:
    if bias is None:
        return None
    bias = checked("The bias", bias if bias.dtype is dtype else bias.to(dtype), dtype, n, device)
    return bias if bias.dim() == 1 else bias.view(n)


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold < 3e38:
        raise ValueError(f"threshold must be a finite positive number, or 0 for no outliers, but it is {threshold}")


def check_quantize(weight: Tensor) -> None:
    """Refuse a weight that `int8_vectorwise_quant` would."""
    _matrix_shape("the weight", weight, FLOATS)


def _fake_quantized(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    columns = A.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64) if threshold else None
    return A.new_empty(A.shape, dtype=torch.int8), A.new_empty(math.prod(A.shape[:-1]), dtype=torch.float32), columns


def _fake_double_quantized(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    codes, scales, columns = _fake_quantized(A, threshold)
    return codes, torch.empty_like(codes), scales, scales.new_empty(A.shape[-1]), columns


def _empty_product(A: Tensor, B: Tensor, dtype: torch.dtype) -> Tensor:
    return A.new_empty((*A.shape[:-1], B.shape[0]), dtype=dtype)


@operator("int8_vectorwise_quant(Tensor A, float threshold=0.0) -> (Tensor, Tensor, Tensor?)", _fake_quantized)
def int8_vectorwise_quant(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, row scales and outlier columns. Listing the columns waits for the GPU."""
    m, k = _matrix_shape("A", A, FLOATS)
    check_threshold(threshold)
    codes, scales, columns = backend_for(A).quantize_rows(A.detach().contiguous().view(m, k), threshold)
    return codes.view(A.shape), scales, columns


@operator(
    "int8_double_quant(Tensor A, float threshold=0.0) -> (Tensor, Tensor, Tensor, Tensor, Tensor?)",
    _fake_double_quantized,
)
def int8_double_quant(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Row codes, column codes, row scales, column scales and outlier columns."""
    row_codes, row_scales, columns = int8_vectorwise_quant(A, threshold)
    x = A.detach().contiguous().view(len(row_scales), A.shape[-1])
    column_codes, column_scales = reference.quantize_columns(x, threshold)
    return row_codes, column_codes.view(A.shape), row_scales, column_scales, columns


@operator(
    "int8_dequantize(Tensor A, Tensor stats, ScalarType dtype) -> Tensor",
    lambda A, stats, dtype: A.new_empty(A.shape, dtype=dtype),
)
def int8_dequantize(A: Tensor, stats: Tensor, dtype: torch.dtype) -> Tensor:
    """Decode rows in float32 and round once to `dtype`."""
    m, k = _matrix_shape("A", A, (torch.int8,))
    check_choice("dtype", dtype, FLOATS)
    rows = Weight8(A.contiguous().view(m, k), _checked_scales("stats", stats, m, A.device))
    return backend_for(A).dequantize_rows(rows, dtype).view(A.shape)


@operator(
    "int8_vectorwise_dequant(Tensor A, Tensor stats) -> Tensor",
    lambda A, stats: A.new_empty(A.shape, dtype=torch.float32),
)
def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    return int8_dequantize(A, stats.float(), torch.float32)


@operator("int8_linear_matmul.out(Tensor A, Tensor B, Tensor! out) -> ()", lambda A, B, out: None)
def int8_linear_matmul_out(A: Tensor, B: Tensor, out: Tensor) -> None:
    m, k = _matrix_shape("A", A, (torch.int8,))
    codes, weight = A.contiguous(), _checked_weight(B, k, A.device)
    check_out("out", out, torch.int32, (*A.shape[:-1], len(B)), A.device)
    with contiguous_output(out) as sums:
        backend_for(A).integer_product(codes.view(m, k), weight, sums.view(m, len(B)))


@operator(
    "int8_linear_matmul(Tensor A, Tensor B) -> Tensor", lambda A, B: _empty_product(A, B, torch.int32), is_product=True
)
def int8_linear_matmul(A: Tensor, B: Tensor) -> Tensor:
    """A·Bᵀ in int32."""
    out = A.new_empty(A.shape[:-1] + B.shape[:1], dtype=torch.int32)
    int8_linear_matmul_out(A, B, out)
    return out


@operator(
    "int8_mm_dequant(Tensor A, Tensor row_stats, Tensor col_stats, ScalarType? dtype=None, Tensor? bias=None)"
    " -> Tensor",
    lambda A, row_stats, col_stats, dtype=None, bias=None: A.new_empty(A.shape, dtype=dtype or torch.float16),
)
def int8_mm_dequant(
    A: Tensor, row_stats: Tensor, col_stats: Tensor, dtype: torch.dtype | None = None, bias: Tensor | None = None
) -> Tensor:
    """Scale the result of `int8_linear_matmul`, and add the bias."""
    m, n = _matrix_shape("A", A, (torch.int32,))
    dtype = dtype or torch.float16
    check_choice("dtype", dtype, FLOATS)
    row_scales = _checked_scales("row_stats", row_stats, m, A.device)
    weight_scales = _checked_scales("col_stats", col_stats, n, A.device)
    bias = _checked_bias(bias, torch.float32, n, A.device)
    return reference.rescale(A.contiguous().view(m, n), row_scales, weight_scales, bias, dtype).view(A.shape)


def _scaled_product(
    A: Tensor,
    B: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    x: Tensor | None = None,
    columns: Tensor | None = None,
) -> Tensor:
    """Checks everything but `x` and its outlier `columns`."""
    m, k = _matrix_shape("The codes", A, (torch.int8,))
    check_choice("dtype", dtype, FLOATS)
    codes, weight = A.contiguous(), _checked_weight(B, k, A.device)
    n = len(weight)
    row_scales = _checked_scales("The input's scales", row_stats, m, A.device)
    weight_scales = _checked_scales("The weight's scales", col_stats, n, A.device)
    bias = _checked_bias(bias, dtype, n, A.device)
    rows = Weight8(codes.view(m, k), row_scales)
    y = backend_for(A).scaled_product(rows, Weight8(weight, weight_scales), bias, dtype, x, columns)
    return y.view(*A.shape[:-1], n)


@operator(
    "int8_scaled_mm(Tensor A, Tensor B, Tensor row_stats, Tensor col_stats, Tensor? bias=None, ScalarType? dtype=None)"
    " -> Tensor",
    lambda A, B, row_stats, col_stats, bias=None, dtype=None: _empty_product(A, B, dtype or torch.float16),
    is_product=True,
)
def int8_scaled_mm(
    A: Tensor,
    B: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`int8_linear_matmul` and `int8_mm_dequant` in one kernel."""
    return _scaled_product(A, B, row_stats, col_stats, bias, dtype or torch.float16)


@operator(
    "int8_mixed_scaled_mm(Tensor A, Tensor CA, Tensor CB, Tensor SCA, Tensor SCB, Tensor? outlier_cols=None,"
    " Tensor? bias=None) -> (Tensor, Tensor?)",
    lambda A, CA, CB, SCA, SCB, outlier_cols=None, bias=None: (
        _empty_product(CA, CB, A.dtype),
        None if outlier_cols is None else A.new_empty((*A.shape[:-1], outlier_cols.numel())),
    ),
    is_product=True,
)
def int8_mixed_scaled_mm(
    A: Tensor,
    CA: Tensor,
    CB: Tensor,
    SCA: Tensor,
    SCB: Tensor,
    outlier_cols: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The product for an input that `int8_vectorwise_quant` has split, and the input's outlier columns.

    Checking the column numbers waits for the GPU.
    """
    m, k = _matrix_shape("A", A, FLOATS)
    check_out("CA", CA, torch.int8, A.shape, A.device)
    if outlier_cols is None:
        return _scaled_product(CA, CB, SCA, SCB, bias, A.dtype), None
    columns = checked("outlier_cols", outlier_cols, torch.int64, outlier_cols.numel(), A.device).flatten()
    if ((columns < 0) | (columns >= k)).any():
        raise ValueError(f"outlier_cols must number columns of A, from 0 to {k - 1}")
    y = _scaled_product(CA, CB, SCA, SCB, bias, A.dtype, A.contiguous().view(m, k), columns)
    return y, A.index_select(-1, columns)


def checked_layer(x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float) -> tuple[Weight8, Tensor | None]:
    """The operands of a layer's product, made contiguous."""
    _, k = _matrix_shape("the input", x, FLOATS)
    check_threshold(threshold)
    codes = _checked_weight(weight.codes, k, x.device)
    scales = checked("The weight's scales (SCB)", weight.scales, torch.float32, codes.shape[0], x.device)
    if bias is not None:
        bias = checked("The bias", bias, bias.dtype, codes.shape[0], x.device)
    return Weight8(codes, scales), bias


keep_old_names(__name__)
