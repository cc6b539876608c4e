"""The product with a 4-bit weight."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats.scales import Scales
from ..formats.weight4 import Weight4
from ..ops.checks import copy_into
from ..ops.gradients import bias_gradient
from ..ops.matmul4 import matmul4
from .quant_state import QuantState


def _is_reversed(A: Tensor, shape: Sequence[int]) -> bool:
    """Whether the input fits only the weight's first dimension, which asks for x·W."""
    return len(shape) == 2 and A.ndim > 0 and shape[1] != A.shape[-1] == shape[0]


class MatMul4Bit(torch.autograd.Function):
    """`matmul_4bit` in the form that code written for bitsandbytes applies or subclasses."""

    @staticmethod
    def forward(
        ctx: Any,
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        bias: Tensor | None = None,
        quant_state: QuantState | None = None,
    ) -> Tensor:
        if quant_state is None:
            raise ValueError("MatMul4Bit needs quant_state; pass the one that quantize_4bit returned with B")
        weight = quant_state.weight(B)
        ctx.reversed = _is_reversed(A, weight.shape)
        ctx.save_for_backward(*weight.tensors[:5])
        ctx.layout = weight.scales.blocksize, weight.scales.group, weight.shape, weight.quant_type
        if out is not None:
            ctx.mark_dirty(out)
        return copy_into("out", out, matmul4(A, weight, bias, ctx.reversed))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (packed, absmax, codes, book, offset), (blocksize, group, shape, quant_type) = ctx.saved_tensors, ctx.layout
        weight = Weight4(packed, Scales(blocksize, absmax, codes, book, offset, group), shape, quant_type)
        grad_input = matmul4(grad_output, weight, None, not ctx.reversed) if ctx.needs_input_grad[0] else None
        grad_bias = bias_gradient(grad_output, torch.float32) if any(ctx.needs_input_grad[3:4]) else None
        return grad_input, None, None, grad_bias, None


def linear_4bit(x: Tensor, packed: Tensor, state: QuantState, bias: Tensor | None) -> Tensor:
    """x·Wᵀ + bias, and never the reversed product."""
    return matmul4(x, state.weight(packed), bias)


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    int8: bool = False,
) -> Tensor:
    """A·Wᵀ + bias in A's dtype, where `B` is the packed W or its `.t()`, and `quant_state.shape` is W's.

    `int8` permits rounding A and W's values to 8 bits where that is faster, here and in the gradient. It adds an
    error of about 1%.
    """
    if quant_state is None:
        raise ValueError("matmul_4bit needs quant_state; pass the one that quantize_4bit returned with B")
    weight = quant_state.weight(B)
    if is_reversed := _is_reversed(A, weight.shape):
        warnings.warn(
            f"The input's width fits only the first size of the weight {tuple(weight.shape)}, so this computes A·W. "
            "That is deprecated; quantize the weight as (out_features, in_features).",
            DeprecationWarning,
            stacklevel=2,
        )
    return copy_into("out", out, matmul4(A, weight, bias, is_reversed, None, int8))


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    """A·Wᵀ with `state.code` as the codebook, and no gradient.

    `state.shape` alone says how W lies, so `transposed_A` and `transposed_B` change nothing.
    """
    if state is None or state.shape is None or state.code is None:
        raise ValueError("gemv_4bit needs state, with its shape and code; pass the one that quantize_4bit returned")
    weight = Weight4(B.detach(), state.scales(), state.shape, state.quant_type or "nf4", state.code)
    return copy_into("out", out, matmul4(A.detach(), weight))
