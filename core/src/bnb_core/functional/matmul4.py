"""The product with a 4-bit weight, and its gradient."""

import warnings
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._torch.autocast import without_autocast
from ..formats.scales import Scales
from ..ops import matmul4 as ops
from ..ops.checks import copy_into
from ..ops.four_bit import decode, plain_absmax
from .quant_state import QuantState


def _is_reversed(A: Tensor, shape: torch.Size) -> bool:
    """Whether the input fits only the weight's first dimension, which asks for x·W."""
    return len(shape) == 2 and A.ndim > 0 and shape[1] != A.shape[-1] == shape[0]


class MatMul4Bit(torch.autograd.Function):
    """`matmul_4bit` with gradients for the input and the bias. The backward decodes the weight again."""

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
        scales = quant_state.scales()
        shape, quant_type = quant_state.four_bit_layout()
        ctx.reversed = _is_reversed(A, shape)
        if ctx.reversed:
            y = torch.nn.functional.linear(A, decode(B, scales, quant_type, shape, A.dtype).t(), bias)
        else:
            y = ops.linear(A, B, scales, shape, quant_type, bias)
        # Saved this way, the weight is seen by activation checkpointing, offloading and the check for changes.
        ctx.save_for_backward(B, scales.absmax, scales.codes, scales.book, scales.offset)
        ctx.blocksize, ctx.group, ctx.shape, ctx.quant_type = scales.blocksize, scales.group, shape, quant_type
        if out is not None:
            ctx.mark_dirty(out)
        return copy_into("out", out, y)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_input = grad_bias = None
        if ctx.needs_input_grad[0]:
            packed, absmax, codes, book, offset = ctx.saved_tensors
            scales = Scales(ctx.blocksize, absmax, codes, book, offset, ctx.group)
            weight = decode(packed.detach(), scales, ctx.quant_type, ctx.shape, grad_output.dtype)
            # torch.compile runs a backward under its forward's autocast.
            with without_autocast(grad_output):
                grad_input = grad_output @ (weight.t() if ctx.reversed else weight)
        if any(ctx.needs_input_grad[3:4]):
            grad_bias = grad_output.sum_to_size(grad_output.shape[-1:])
        return grad_input, None, None, grad_bias, None


def linear_4bit(x: Tensor, packed: Tensor, state: QuantState, bias: Tensor | None) -> Tensor:
    """x·Wᵀ + bias, which involves autograd only if a gradient is needed."""
    shape, quant_type = state.four_bit_layout()
    if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        ops.check_shapes(x, shape)  # MatMul4Bit would take a reversed product too
        y: Tensor = MatMul4Bit.apply(x, packed, None, bias, state)  # type: ignore[no-untyped-call]
        return y
    return ops.linear(x, packed, state.scales(), shape, quant_type, bias)


def matmul_4bit(
    A: Tensor, B: Tensor, quant_state: QuantState, out: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """A·Wᵀ + bias in A's dtype, where `B` is the packed W or its `.t()`, and `quant_state.shape` is W's."""
    if quant_state is None:
        raise ValueError("matmul_4bit needs quant_state; pass the one that quantize_4bit returned with B")
    shape, _ = quant_state.four_bit_layout()
    if bias is not None and bias.dtype is not A.dtype:
        bias = bias.to(A.dtype)
    if not _is_reversed(A, shape):
        return copy_into("out", out, linear_4bit(A, B, quant_state, bias))
    warnings.warn(
        f"The input's width fits only the first size of the weight {tuple(shape)}, so this computes A·W. "
        "That is deprecated; quantize the weight as (out_features, in_features).",
        DeprecationWarning,
        stacklevel=2,
    )
    return copy_into("out", out, MatMul4Bit.apply(A, B, None, bias, quant_state))  # type: ignore[no-untyped-call]


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    """A·Wᵀ with `state.code` as the code book, and no gradient.

    `state.shape` alone says how W lies, so `transposed_A` and `transposed_B` change nothing.
    """
    if state is None or state.shape is None or state.code is None:
        raise ValueError("gemv_4bit needs state, with its shape and code; pass the one that quantize_4bit returned")
    scales = state.scales()
    y = ops.gemv_4bit(A.detach(), B.detach(), state.shape, plain_absmax(scales), state.code, scales.blocksize)
    return copy_into("out", out, y)
