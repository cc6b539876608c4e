"""The blockwise 8-bit operators."""

import torch
from torch import Tensor

from ..codebooks import BOOK_SIZE
from ..cuda import codec
from ..cuda.gpu import gpu_for
from ..reference import blockwise as reference
from ..scales import Scales
from .checks import BLOCK_SIZES, FLOATS, check_choice, check_out, checked, checked_scales, contiguous_output
from .library import fake_out, needs_dispatcher, operator


def _check_quantize(A: Tensor, code: Tensor, blocksize: int) -> Tensor:
    check_choice("The input's dtype", A.dtype, FLOATS)
    check_choice("blocksize", blocksize, BLOCK_SIZES)
    return checked("code", code, torch.float32, BOOK_SIZE, A.device)


def _quantize(x: Tensor, book: Tensor, blocksize: int, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    if gpu := gpu_for(x):
        return codec.quantize_8bit(gpu, x, book, blocksize, offset)
    return reference.quantize_8bit(x, book, blocksize, offset)


def _fake_quantize(A: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    _check_quantize(A, code, blocksize)
    blocks = (A.numel() + blocksize - 1) // blocksize
    return A.new_empty(A.shape, dtype=torch.uint8), A.new_empty(blocks, dtype=torch.float32)


@operator("quantize_blockwise(Tensor A, Tensor code, int blocksize) -> (Tensor, Tensor)", _fake_quantize)
def quantize_blockwise(A: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    book = _check_quantize(A, code, blocksize)
    return _quantize(A.contiguous(), book, blocksize, None)


def quantize_centred(A: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and scales of `A - offset` in float32, and `offset`: the mean, with non-finite values as zero."""
    book = _check_quantize(A, code, blocksize)
    x = A.float().contiguous()
    offset = x.nan_to_num(0.0, 0.0, 0.0).mean() if x.numel() else x.new_zeros(())
    if needs_dispatcher(x):
        return *quantize_blockwise(x - offset, book, blocksize), offset
    return *_quantize(x, book, blocksize, offset), offset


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


def _dequantize(codes: Tensor, scales: Scales, book: Tensor, out: Tensor) -> Tensor:
    if gpu := gpu_for(codes):
        codec.dequantize_8bit(gpu, codes, scales, book, out)
    else:
        reference.dequantize_8bit(codes, scales, book, out)
    return out


def _fake_dequantize(A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype) -> Tensor:
    _check_dequantize(A, absmax, code, blocksize, dtype)
    return A.new_empty(A.shape, dtype=dtype)


_DEQUANTIZE = "Tensor A, Tensor absmax, Tensor code, int blocksize, ScalarType dtype"


@operator(f"dequantize_blockwise({_DEQUANTIZE}) -> Tensor", _fake_dequantize)
def dequantize_blockwise(A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype) -> Tensor:
    return _dequantize(*_check_dequantize(A, absmax, code, blocksize, dtype), A.new_empty(A.shape, dtype=dtype))


@operator(f"dequantize_blockwise.out({_DEQUANTIZE}, Tensor! out) -> ()", fake_out(_fake_dequantize))
def dequantize_blockwise_out(
    A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype, out: Tensor
) -> None:
    inputs = _check_dequantize(A, absmax, code, blocksize, dtype)
    check_out("out", out, dtype, A.shape, A.device)
    with contiguous_output(out) as buffer:
        _dequantize(*inputs, buffer)
