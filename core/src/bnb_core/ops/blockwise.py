"""The blockwise 8-bit operators."""

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.reference import blockwise as reference
from ..formats.codebooks import BOOK_SIZE, shared_book
from ..formats.scales import Nested, Scales
from .checks import BLOCK_SIZES, FLOATS, check_choice, check_out, checked, checked_scales, contiguous_output
from .library import fake_out, needs_dispatcher, operator


def _check_quantize(A: Tensor, code: Tensor, blocksize: int) -> Tensor:
    check_choice("The input's dtype", A.dtype, FLOATS)
    check_choice("blocksize", blocksize, BLOCK_SIZES)
    return checked("code", code, torch.float32, BOOK_SIZE, A.device)


def _fake_quantize(A: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    _check_quantize(A, code, blocksize)
    blocks = (A.numel() + blocksize - 1) // blocksize
    return A.new_empty(A.shape, dtype=torch.uint8), A.new_empty(blocks, dtype=torch.float32)


@operator("quantize_blockwise(Tensor A, Tensor code, int blocksize) -> (Tensor, Tensor)", _fake_quantize)
def quantize_blockwise(A: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    return backend_for(A).quantize_8bit(A.contiguous(), _check_quantize(A, code, blocksize), blocksize)


def quantize_scales(scales: Tensor, group: int) -> Nested:
    """Quantize float32 scales about their mean, with the signed book."""
    x, book = scales.contiguous(), shared_book("signed", scales.device)
    if needs_dispatcher(x):
        return reference.quantize_scales(x, book, group, quantize_blockwise)
    return backend_for(x).quantize_scales(x, _check_quantize(x, book, group), group)


def _check_dequantize(
    A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype
) -> tuple[Tensor, Scales, Tensor]:
    check_choice("The result's dtype", dtype, FLOATS)
    count, device = A.numel(), A.device
    return (
        checked("A", A, torch.uint8, count, device),
        checked_scales(Scales(blocksize, absmax), count, device),
        checked("code", code, torch.float32, BOOK_SIZE, device),
    )


def _fake_dequantize(A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype) -> Tensor:
    _check_dequantize(A, absmax, code, blocksize, dtype)
    return A.new_empty(A.shape, dtype=dtype)


_DEQUANTIZE = "Tensor A, Tensor absmax, Tensor code, int blocksize, ScalarType dtype"


@operator(f"dequantize_blockwise({_DEQUANTIZE}) -> Tensor", _fake_dequantize)
def dequantize_blockwise(A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype) -> Tensor:
    (codes, scales, book), backend = _check_dequantize(A, absmax, code, blocksize, dtype), backend_for(A)
    backend.dequantize_8bit(codes, scales, book, out := backend.new_empty(A, A.shape, dtype))
    return out


@operator(f"dequantize_blockwise.out({_DEQUANTIZE}, Tensor! out) -> ()", fake_out(_fake_dequantize))
def dequantize_blockwise_out(
    A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype, out: Tensor
) -> None:
    inputs = _check_dequantize(A, absmax, code, blocksize, dtype)
    check_out("out", out, dtype, A.shape, A.device)
    with contiguous_output(out) as buffer:
        backend_for(A).dequantize_8bit(*inputs, buffer)
