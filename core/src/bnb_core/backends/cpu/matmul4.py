"""The 4-bit product on a CPU."""

import ctypes
import math

import torch
from torch import Tensor

from ...formats.weight4 import Epilogue, Weight4
from ...plugins.cpu.table import ENUMS, PRODUCT4
from ..backend import Product
from . import structs
from .kernels import DTYPES, Kernels, address


def _narrowest_format(dtype: torch.dtype, weight: Weight4, int8: bool) -> str:
    """Words leave an error of 0.01% to 0.07%, which is below the rounding of bfloat16 but not of float16."""
    if weight.codebook is not None:  # it may hold any values
        return "floats"
    return "bytes" if int8 else "words" if dtype is torch.bfloat16 else "floats"


class Matmul4:
    """A product with one weight, which is not empty. Above `few_tokens`, if that is given, it takes the tile kernel."""

    def __init__(
        self, kernels: Kernels, dtype: torch.dtype, weight: Weight4, transposed: bool, epilogue: Epilogue | None,
        int8: bool, few_tokens: int | None,
    ) -> None:  # fmt: skip
        *stack, n, k = map(int, weight.shape)
        self._kernels = kernels
        self._inputs, self._outputs = (n, k) if transposed else (k, n)
        self._struct = PRODUCT4.pack(
            weight=structs.weight4(weight),
            bias=address(epilogue and epilogue.bias),
            experts=math.prod(stack),
            n=n,
            k=k,
            dtype=DTYPES[dtype],
            transposed=bool(transposed),
            narrowest=ENUMS["FORMAT"].index(_narrowest_format(dtype, weight, int8)),
            few_tokens=-1 if few_tokens is None else few_tokens,
        )

    def product(self, other: Product, most_tokens: float) -> Product:
        """`other` serves more than `most_tokens`, and explains the starts that the kernel refuses."""
        call = self._kernels.caller("matmul4", "product", "x", "tokens", "starts", "out")
        struct, inputs, outputs = self._struct, self._inputs, self._outputs

        def product(x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None) -> Tensor:
            tokens = x.numel() // inputs
            if tokens <= most_tokens:
                out = x.new_empty((*x.shape[:-1], outputs))
                if call(struct, x.data_ptr(), tokens, None if starts is None else starts.data_ptr(), out.data_ptr()):
                    return out
            return other(x, weight, starts, epilogue)

        return product

    def plan(self, tokens: int) -> tuple[str, str]:
        """The kernel, and what it multiplies."""
        kernel, format = ctypes.c_int32(), ctypes.c_int32()
        places = {"kernel": ctypes.addressof(kernel), "format": ctypes.addressof(format)}
        self._kernels.run("plan_matmul4", product=self._struct, tokens=tokens, **places)
        return ENUMS["KERNEL"][kernel.value], ENUMS["FORMAT"][format.value]
