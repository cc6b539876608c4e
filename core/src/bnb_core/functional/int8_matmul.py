"""The LLM.int8 product."""

from typing import Any

import torch
from torch import Tensor

from ..formats.weight8 import Weight8
from ..ops.checks import copy_into
from ..ops.gradients import bias_gradient, weight_gradient
from ..ops.int8 import int8_vectorwise_quant
from ..ops.library import needs_dispatcher
from ..ops.matmul8 import dense_product, matmul8
from .int8_state import MatmulLtState


def _quantized_weight(B: Tensor, state: MatmulLtState) -> Weight8:
    """The codes and scales that stand for `B`."""
    codes, scales = state.CB, state.SCB
    if B.is_floating_point() and (state.has_fp16_weights or codes is None or scales is None):
        codes, scales, _ = int8_vectorwise_quant(B, 0.0)
        if not needs_dispatcher(B):  # what a tracer or a transform makes must not outlive it
            state.CB, state.SCB = codes, scales
    elif scales is None and (scales := getattr(B, "SCB", None)) is None:
        raise ValueError(
            "The weight is int8, but its scales are missing. Load the checkpoint's SCB too, "
            "or set state.SCB to the scales that int8_vectorwise_quant returned"
        )
    return Weight8(B if codes is None else codes, scales)


def _master(B: Tensor, state: MatmulLtState) -> Tensor | None:
    """`B`, if gradients go through it and not through its codes."""
    return B if B.is_floating_point() and (state.has_fp16_weights or B.requires_grad) else None


def _product(A: Tensor, weight: Weight8, master: Tensor | None, bias: Tensor | None, state: MatmulLtState) -> Tensor:
    y, outliers = matmul8(A, weight, bias, state.threshold, master)
    state.idx = outliers
    return y


class MatMul8bitLt(torch.autograd.Function):
    """`matmul` in the form that code written for bitsandbytes applies or subclasses."""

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
        weight, master = _quantized_weight(B, state), _master(B, state)
        ctx.save_for_backward(A if B.requires_grad else None, *(weight if master is None else (master, None)))
        return _product(A, weight, master, bias, state)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        A, B, scales = ctx.saved_tensors
        needs_A, needs_B, _, needs_bias, _ = (*ctx.needs_input_grad, False, False, False)[:5]
        grad_A = dense_product(grad_output, True, B if scales is None else Weight8(B, scales)) if needs_A else None
        grad_B = weight_gradient(grad_output, A) if needs_B else None
        return grad_A, grad_B, None, bias_gradient(grad_output, torch.float32) if needs_bias else None, None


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
    y = _product(A, _quantized_weight(B, state), _master(B, state), bias, state)
    return y if out is None else copy_into("out", out, y)
