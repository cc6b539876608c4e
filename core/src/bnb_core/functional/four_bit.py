"""Quantization to NF4 and FP4, and back."""

import torch
from torch import Tensor

from ..formats.codebooks import shared_book
from ..ops import four_bit as ops
from ..ops.checks import whole_blocksize
from ..ops.matmul4 import NESTED_BLOCKSIZE
from .blockwise import deliver, nest
from .quant_state import QuantState

DEFAULT_BLOCKSIZE = 64


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """Pack `A` into a column of `quant_storage`, two elements to a byte, with one scale for each block.

    `out` and `absmax`, if given, receive the packed data and the float32 scales.
    `compress_statistics` then quantizes the scales to 8 bits.
    """
    blocksize = DEFAULT_BLOCKSIZE if blocksize is None else whole_blocksize(blocksize)
    packed, scales = ops.quantize_4bit(A.detach() if A.requires_grad else A, blocksize, quant_type, quant_storage)
    if out is not None or absmax is not None:
        packed, scales = deliver(("out", packed, out), ("absmax", scales, absmax))
    state = QuantState(scales, A.shape, shared_book(quant_type, packed.device), blocksize, quant_type, A.dtype)
    if compress_statistics:
        nest(state, NESTED_BLOCKSIZE)
    return packed, state


def search_4bit(
    A: Tensor,
    *,
    blocksize: int = DEFAULT_BLOCKSIZE,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` with less error, in the same format: each block gets the best of 16 scales, of either sign."""
    blocksize = whole_blocksize(blocksize)
    packed, scales = ops.search_4bit(A.detach(), blocksize, quant_type, quant_storage)
    state = QuantState(scales, A.shape, shared_book(quant_type, packed.device), blocksize, quant_type, A.dtype)
    if compress_statistics:
        nest(state, NESTED_BLOCKSIZE)
    return packed, state


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """The inverse of `quantize_4bit`. A matrix comes back transposed if the packed column `A` was.

    Without a state, `absmax`, `blocksize`, `quant_type` and the shape and dtype of `out` stand for one.
    """
    if quant_state is None:
        if absmax is None or out is None:
            raise ValueError("dequantize_4bit needs quant_state, or else both absmax and out")
        blocksize = DEFAULT_BLOCKSIZE if blocksize is None else whole_blocksize(blocksize)
        quant_state = QuantState(absmax, out.shape, None, blocksize, quant_type, out.dtype)
    packed = A.detach()  # a plain tensor, whose attributes are quick to read
    values = ops.dequantize(quant_state.weight(packed), quant_state.dtype or torch.float32, out)
    transposed = packed.ndim == 2 and packed.shape[0] == 1 and packed.shape[1] > 1
    return values.t() if transposed else values


def quantize_nf4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "nf4", quant_storage)


def quantize_fp4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "fp4", quant_storage)


def dequantize_nf4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "nf4")


def dequantize_fp4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "fp4")
