"""LLM.int8 operators. Inputs may have any leading dimensions, which count as rows."""

import math

import torch
from torch import Tensor

from ..backends.cuda.int8 import launch as kernels
from ..backends.cuda.int8.launch import OutlierList as OutlierList
from ..backends.cuda.runtime.gpu import gpu_for
from ..backends.reference import int8 as reference
from .checks import FLOATS, check_choice, check_device, check_memory, check_out, checked, contiguous_output
from .library import operator
from .prepared import key_of, recall, remember

# Kernels number rows in 32 bits, and each of 32 lanes sums its share of a row in int32.
_MAX_ROWS = 2**30
_MAX_WIDTH = 2**22 - 512


def _matrix_shape(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> tuple[int, int]:
    """Check a tensor whose last dimension is a row, and return the number of rows and their width."""
    check_choice(f"The dtype of {name}", tensor.dtype, dtypes)
    if not tensor.dim():
        raise ValueError(f"{name} must have at least one dimension, but it is a scalar")
    *leading, width = tensor.shape
    rows = math.prod(leading)
    if rows > _MAX_ROWS or width > _MAX_WIDTH:
        raise ValueError(
            f"{name} has {rows} rows of {width} elements, but int8 operations take at most "
            f"{_MAX_ROWS} rows of {_MAX_WIDTH}; split it"
        )
    return rows, width


def _checked_weight(weight: Tensor, width: int, device: torch.device) -> Tensor:
    shape = weight.shape
    if weight.dtype is not torch.int8 or len(shape) != 2 or shape[1] != width or shape[0] > _MAX_ROWS:
        raise ValueError(
            f"The weight must be an int8 matrix whose rows are as long as the input's ({width}), "
            f"but it has shape {tuple(shape)} and dtype {weight.dtype}"
        )
    check_device("The weight", weight, device)
    check_memory("The weight", weight)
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
    x = A.detach().contiguous()
    if (gpu := gpu_for(x)) and m and k:
        codes, scales, outliers = kernels.quantize_rows(gpu, x, m, k, threshold)
        return codes, scales, None if outliers is None else outliers.columns()
    codes, scales, columns = reference.quantize_rows(x.view(m, k), threshold)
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
    check_memory("A", A)
    codes, scales = A.contiguous(), _checked_scales("stats", stats, m, A.device)
    if (gpu := gpu_for(A)) and m and k:
        return kernels.dequantize_rows(gpu, codes, scales, m, k, dtype)
    return reference.dequantize_rows(codes.view(m, k), scales, dtype).view(A.shape)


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
    if (gpu := gpu_for(A)) and k and out.numel():
        with contiguous_output(out) as sums:
            kernels.integer_product(gpu, codes, weight, sums, m)
    else:
        out.copy_(reference.integer_product(codes.view(m, k), weight).view(out.shape))


@operator("int8_linear_matmul(Tensor A, Tensor B) -> Tensor", lambda A, B: _empty_product(A, B, torch.int32))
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
    if (gpu := gpu_for(A)) and m and n and k:
        y = kernels.product(gpu, codes.view(m, k), row_scales, weight, weight_scales, bias, dtype, x, columns)
    else:
        y = reference.product(codes.view(m, k), row_scales, weight, weight_scales, bias, dtype, x, columns)
    return y.view(*A.shape[:-1], n)


@operator(
    "int8_scaled_mm(Tensor A, Tensor B, Tensor row_stats, Tensor col_stats, Tensor? bias=None, ScalarType? dtype=None)"
    " -> Tensor",
    lambda A, B, row_stats, col_stats, bias=None, dtype=None: _empty_product(A, B, dtype or torch.float16),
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


def linear_and_outliers(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float
) -> tuple[Tensor, Tensor | OutlierList | None]:
    """`int8_linear`, and the outlier columns it found. Kernels leave those on the GPU, unread."""
    if bias is not None and bias.dtype is not x.dtype:
        bias = bias.to(x.dtype)  # before the key is made, so that it has the address that the kernel reads
    x, gpu, operands = x.contiguous(), gpu_for(x), (weight, scales, bias)
    key = key_of(gpu, x, operands, float(threshold), weight.shape) if gpu else ()
    linear: kernels.Linear | None = recall(key)
    if linear:
        return linear(x)

    m, k = _matrix_shape("the input", x, FLOATS)
    check_threshold(threshold)
    device = x.device
    weight = _checked_weight(weight, k, device)
    n = weight.shape[0]
    scales = _checked_scales("The weight's scales (SCB)", scales, n, device)
    bias = _checked_bias(bias, x.dtype, n, device)
    if gpu and m and n and k:
        linear = kernels.prepare_linear(gpu, x, weight, scales, bias, threshold, m)
        remember(key, linear, operands)
        return linear(x)
    rows = x.view(m, k)
    codes, row_scales, columns = reference.quantize_rows(rows, threshold)
    y = reference.product(codes, row_scales, weight, scales, bias, x.dtype, rows, columns)
    # Autograd forbids changing a view in place when a custom function returned it.
    return y.view(*x.shape[:-1], n).detach(), columns


@operator(
    "int8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, float threshold) -> Tensor",
    lambda x, weight, scales, bias, threshold: _empty_product(x, weight, x.dtype),
)
def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    """x·Wᵀ + bias by LLM.int8, in the dtype of `x`. With kernels it never waits for the GPU."""
    return linear_and_outliers(x, weight, scales, bias, threshold)[0]
