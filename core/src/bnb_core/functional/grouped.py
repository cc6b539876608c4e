"""The product with a stack of 4-bit experts, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from ..ops.grouped import grouped_gemm_4bit
from .quant_state import QuantState


class _GroupedMatMul4Bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, A: Tensor, B: Tensor, starts: Tensor, state: QuantState) -> Tensor:
        shape, quant_type = state.four_bit_layout()
        scales = state.scales()
        ctx.save_for_backward(B, starts, scales.absmax, scales.codes, scales.book, scales.offset)
        ctx.layout = shape, quant_type, scales.blocksize, scales.group
        return grouped_gemm_4bit(A, B, shape, starts, quant_type, False, *scales)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        B, starts, absmax, codes, book, offset = ctx.saved_tensors
        shape, quant_type, blocksize, group = ctx.layout
        scales = blocksize, absmax, codes, book, offset, group
        return grouped_gemm_4bit(grad_output, B, shape, starts, quant_type, True, *scales), None, None, None


def grouped_matmul_4bit(A: Tensor, B: Tensor, quant_state: QuantState, starts: Tensor) -> Tensor:
    """Multiply each expert's rows of `A` by its weight's transpose, reading only experts that have rows.

    `B` packs a stack of shape (experts, out_features, in_features), and the rows of `A` are sorted by expert.
    `starts` is int32 and ascends, with the first row of every expert after the first, as for `torch.tensor_split`.
    """
    if torch.is_grad_enabled() and A.requires_grad:
        y: Tensor = _GroupedMatMul4Bit.apply(A, B, starts, quant_state)  # type: ignore[no-untyped-call]
        return y
    shape, quant_type = quant_state.four_bit_layout()
    return grouped_gemm_4bit(A, B, shape, starts, quant_type, False, *quant_state.scales())
