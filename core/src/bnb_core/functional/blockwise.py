"""Blockwise 8-bit quantization."""

import torch
from torch import Tensor

from ..formats.codebooks import shared_book
from ..ops import blockwise as ops
from ..ops.checks import checked, whole_blocksize
from ..ops.four_bit import plain_absmax
from .quant_state import QuantState


def deliver(*results: tuple[str, Tensor, Tensor | None]) -> list[Tensor]:
    """Copy each named result into the caller's buffer for it, where there is one. All are checked first."""
    for name, result, buffer in results:
        if buffer is not None:
            checked(name, buffer, result.dtype, result.numel(), result.device)
    return [result if buffer is None else buffer.copy_(result.view(buffer.shape)) for _, result, buffer in results]


def nest(state: QuantState, blocksize: int) -> None:
    """Quantize a state's scales in their turn."""
    state.absmax, absmax, book, state.offset = ops.quantize_scales(state.absmax, blocksize)
    state.state2 = QuantState(absmax, code=book, blocksize=blocksize, dtype=torch.float32)
    state.nested = True


def _book(code: Tensor | None, device: torch.device) -> Tensor:
    if code is None:
        return shared_book("signed", device)
    return code if code.dtype is torch.float32 and code.device == device else code.to(device, torch.float32)


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """Quantize each block of `A` to uint8 indices into `code`, by default the signed dynamic book.

    `out` and `absmax`, if given, receive the indices and the float32 scales. `nested` quantizes the scales too.
    """
    book, blocksize = _book(code, A.device), whole_blocksize(blocksize)
    codes, scales = ops.quantize_blockwise(A.detach() if A.requires_grad else A, book, blocksize)
    if out is not None or absmax is not None:
        codes, scales = deliver(("out", codes, out), ("absmax", scales, absmax))
    state = QuantState(scales, code=book.clone(), blocksize=blocksize, dtype=A.dtype)
    if nested:
        nest(state, blocksize)
    return codes, state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """The inverse of `quantize_blockwise`. Without a state, `absmax`, `code` and `blocksize` stand for one."""
    if quant_state is None:
        if absmax is None or nested:
            raise ValueError("dequantize_blockwise needs quant_state, or absmax if the scales are not nested")
        dtype = None if out is None else out.dtype
        quant_state = QuantState(absmax, code=code, blocksize=whole_blocksize(blocksize), dtype=dtype)
    scales = quant_state.scales()
    book = _book(quant_state.code, A.device)
    arguments = A, plain_absmax(scales), book, scales.blocksize, quant_state.dtype or torch.float32
    if out is None:
        return ops.dequantize_blockwise(*arguments)
    ops.dequantize_blockwise_out(*arguments, out)
    return out
