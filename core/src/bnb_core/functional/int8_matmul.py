"""The LLM.int8 product and its gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch.autocast import without_autocast
from ..ops import int8 as ops
from ..ops.checks import copy_into
from ..ops.library import PLAIN_DISPATCH, needs_dispatcher
from .int8_state import MatmulLtState


def _quantized_weight(B: Tensor, state: MatmulLtState) -> tuple[Tensor, Tensor]:
    """The codes and scales that stand for `B`."""
    codes, scales = state.CB, state.SCB
    if B.is_floating_point() and (state.has_fp16_weights or codes is None or scales is None):
        codes, scales, _ = ops.int8_vectorwise_quant(B.detach(), 0.0)
        if not is_compiling():
            state.CB, state.SCB = codes, scales
    elif scales is None and (scales := getattr(B, "SCB", None)) is None:
        raise ValueError(
            "The weight is int8, but its scales are missing. Load the checkpoint's SCB too, "
            "or set state.SCB to the scales that int8_vectorwise_quant returned"
        )
    return B if codes is None else codes, scales


def _product(A: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, state: MatmulLtState) -> Tensor:
    if needs_dispatcher(A) or type(codes).__torch_dispatch__ is not PLAIN_DISPATCH:
        traced: Tensor = torch.ops.bnb_core.int8_linear.default(A, codes, scales, bias, state.threshold)
        return traced
    y, state.idx = ops.linear_and_outliers(A, codes, scales, bias, state.threshold)
    return y


class MatMul8bitLt(torch.autograd.Function):
    """`matmul` for inputs that need gradients, which are those of the unquantized product."""

    @staticmethod
    def forward(
        ctx: Any,
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        bias: Tensor | None = None,
        state: MatmulLtState | None = None,
    ) -> Tensor:
        if out is not None:
            raise ValueError("MatMul8bitLt cannot write into out; call matmul(A, B, out) instead")
        if state is None:
            state = MatmulLtState()
        codes, scales = _quantized_weight(B, state)
        if B.is_floating_point() and (state.has_fp16_weights or B.requires_grad):
            ctx.save_for_backward(A if B.requires_grad else None, B, None)
        else:
            ctx.save_for_backward(None, codes, scales)
        return _product(A, codes, scales, bias, state)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        A, weight, scales = ctx.saved_tensors
        needs_A, needs_B, _, needs_bias, _ = (*ctx.needs_input_grad, False, False, False)[:5]
        grad_A = grad_B = grad_bias = None
        rows = grad_output.unsqueeze(0).flatten(0, -2)
        with without_autocast(grad_output):
            if needs_A:
                dtype = grad_output.dtype
                grad_A = grad_output @ (
                    weight.type(dtype) if scales is None else ops.int8_dequantize(weight, scales, dtype)
                )
            if needs_B:
                grad_B = rows.T @ A.unsqueeze(0).flatten(0, -2)
        if needs_bias:
            grad_bias = rows.sum(0, dtype=torch.float32)
        return grad_A, grad_B, None, grad_bias, None


def matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    state: MatmulLtState | None = None,
    threshold: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """A·Bᵀ + bias by LLM.int8, in the dtype of `A`.

    `B` is a floating-point matrix, or int8 codes whose scales are in `state.SCB`. Columns of `A` with
    a magnitude of at least `state.threshold` are multiplied unquantized; a nonzero `threshold` sets it.
    """
    if state is None:
        state = MatmulLtState()
    if threshold:
        state.threshold = threshold
    if torch.is_grad_enabled() and (A.requires_grad or B.requires_grad or (bias is not None and bias.requires_grad)):
        y: Tensor = MatMul8bitLt.apply(A, B, None, bias, state)  # type: ignore[no-untyped-call]
    else:
        y = _product(A, *_quantized_weight(B, state), bias, state)
    return y if out is None else copy_into("out", out, y)
