"""LLM.int8 on a CPU. No operand is empty, unless a function says otherwise."""

import torch
from torch import Tensor

from ...formats.weight8 import Weight8
from ...plugins.cpu.table import WEIGHT8
from ..backend import Int8Product
from .kernels import DTYPES, Kernels, address


class Int8:
    def __init__(self, kernels: Kernels) -> None:
        self._quantize = kernels.caller(
            "quantize_rows", "x", "dtype", "rows", "width", "threshold", "codes", "scales", "columns"
        )
        self._multiply = kernels.caller(
            "int8_product", "weight", "a", "a_scales", "m", "x", "x_dtype", "columns", "outliers", "out"
        )

    def quantize_rows(self, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
        """`x` may have any leading dimensions."""
        width = x.shape[-1]
        rows = x.numel() // width
        codes, scales = x.new_empty((rows, width), dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
        found = x.new_empty(width + 1, dtype=torch.int64) if threshold else None
        self._quantize(
            x.data_ptr(), DTYPES[x.dtype], rows, width, threshold, codes.data_ptr(), scales.data_ptr(), address(found)
        )
        return codes, scales, None if found is None else found[1 : 1 + int(found[0])].clone()

    def multiply(
        self, weight: bytes, codes: Tensor, scales: Tensor | None, x: Tensor | None, columns: Tensor | None, out: Tensor
    ) -> Tensor:
        """`weight` is from `weight8`. Without `scales`, `out` takes the integer sums. `columns` may be empty."""
        dtype, outliers = (0, 0) if x is None or columns is None else (DTYPES[x.dtype], columns.numel())
        rows = codes.data_ptr(), address(scales), codes.shape[0]
        self._multiply(weight, *rows, address(x), dtype, address(columns), outliers, out.data_ptr())
        return out

    def layer(self, weight: bytes, n: int, threshold: float, inherited: Int8Product, most: float) -> Int8Product:
        """`inherited` serves an input that is empty, or has more than `most` elements."""

        def product(x: Tensor, whole: Weight8, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
            if not 0 < x.numel() <= most:
                return inherited(x, whole, bias)  # type: ignore[return-value]
            codes, scales, columns = self.quantize_rows(x, threshold)
            return self.multiply(weight, codes, scales, x, columns, x.new_empty((*x.shape[:-1], n))), columns

        return product


def weight8(codes: Tensor, scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> bytes:
    """`dtype` is that of the bias and the result."""
    n, k = codes.shape
    return WEIGHT8.pack(codes=address(codes), scales=address(scales), bias=address(bias), n=n, k=k, dtype=DTYPES[dtype])
