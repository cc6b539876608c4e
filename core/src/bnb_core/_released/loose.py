"""Released functions that take a weight in pieces, over those that take it as one value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.reference import four_bit, gather
from ..formats.scales import Scales
from ..formats.weight4 import Epilogue, Weight4
from ..formats.weight8 import Weight8
from ..ops.four_bit import dequantize
from ..ops.matmul4 import matmul4
from ..ops.matmul8 import Outliers, matmul8


def linear(
    x: Tensor, packed: Tensor, scales: Scales, shape: Sequence[int], quant_type: str, bias: Tensor | None
) -> Tensor:
    return matmul4(x, Weight4(packed, scales, shape, quant_type), bias)


def decode(
    A: Tensor, scales: Scales, quant_type: str, shape: Sequence[int], dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    return dequantize(Weight4(A, scales, shape, quant_type), dtype, out)


def linear_and_outliers(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float
) -> tuple[Tensor, Outliers]:
    return matmul8(x, Weight8(weight, scales), bias, threshold)


def block_scales(scales: Scales) -> Tensor:
    return scales.plain()


def dequantize_4bit(packed: Tensor, scales: Scales, quant_type: str, out: Tensor) -> None:
    four_bit.decode(Weight4(packed, scales, out.shape, quant_type), out)


def linear_4bit(
    x: Tensor, packed: Tensor, scales: Scales, n: int, k: int, quant_type: str, bias: Tensor | None,
    book: Tensor | None = None,
) -> Tensor:  # fmt: skip
    weight = Weight4(packed, scales, (n, k), quant_type, book)
    return four_bit.product(x, weight, None, None if bias is None else Epilogue(bias))


def gather_4bit(rows: Tensor, packed: Tensor, scales: Scales, quant_type: str, n: int, out: Tensor) -> None:
    gather.rows_4bit(rows, Weight4(packed, scales, (n, out.shape[-1]), quant_type), out)


def gather_int8(rows: Tensor, codes: Tensor, scales: Tensor, n: int, out: Tensor) -> None:
    gather.rows_int8(rows, Weight8(codes.view(n, -1), scales), out)
