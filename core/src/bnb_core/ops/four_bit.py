"""The operators that quantize to 4 bits and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.cuda import codec
from ..backends.cuda.runtime.gpu import gpu_for
from ..backends.reference import four_bit as reference
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.scales import Scales
from .blockwise import dequantize_blockwise
from .checks import (
    BLOCK_SIZES,
    FLOATS,
    check_choice,
    check_memory,
    check_out,
    checked_packed,
    checked_scales,
    contiguous_output,
    element_count,
)
from .library import fake_out, needs_dispatcher, operator

STORAGE_DTYPES = (torch.uint8, torch.int8, *FLOATS)


def check_quantize(A: Tensor, blocksize: int, quant_type: str, quant_storage: torch.dtype) -> None:
    check_choice("The input's dtype", A.dtype, FLOATS)
    check_choice("blocksize", blocksize, BLOCK_SIZES)
    check_choice("quant_type", quant_type, FOUR_BIT_TYPES)
    check_choice("quant_storage", quant_storage, STORAGE_DTYPES)
    if (A.numel() + 1) // 2 % quant_storage.itemsize:
        raise ValueError(
            f"{A.numel()} elements pack into {(A.numel() + 1) // 2} bytes, which is not a whole number of "
            f"{quant_storage} values; use quant_storage=torch.uint8"
        )


def _fake_quantize(A: Tensor, blocksize: int, quant_type: str, quant_storage: torch.dtype) -> tuple[Tensor, Tensor]:
    check_quantize(A, blocksize, quant_type, quant_storage)
    packed = A.new_empty(((A.numel() + 1) // 2 // quant_storage.itemsize, 1), dtype=quant_storage)
    return packed, A.new_empty((A.numel() + blocksize - 1) // blocksize, dtype=torch.float32)


@operator(
    "quantize_4bit(Tensor A, int blocksize, str quant_type, ScalarType quant_storage) -> (Tensor, Tensor)",
    _fake_quantize,
)
def quantize_4bit(A: Tensor, blocksize: int, quant_type: str, quant_storage: torch.dtype) -> tuple[Tensor, Tensor]:
    check_quantize(A, blocksize, quant_type, quant_storage)
    if gpu := gpu_for(A):
        packed, absmax = codec.quantize_4bit(gpu, A.contiguous(), blocksize, quant_type)
    else:
        packed, absmax = reference.quantize_4bit(A.contiguous(), blocksize, quant_type)
    if quant_storage is not torch.uint8:
        packed = packed.view(quant_storage)
    return packed.unsqueeze(1), absmax


def _check_decode(
    A: Tensor, scales: Scales, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Scales]:
    check_choice("quant_type", quant_type, FOUR_BIT_TYPES)
    check_choice("The result's dtype", dtype, FLOATS)
    count, device = element_count("shape", shape), A.device
    return checked_packed(A, count, device), checked_scales(scales, count, device)


def _decode(packed: Tensor, scales: Scales, quant_type: str, out: Tensor) -> Tensor:
    check_memory("The packed tensor", packed)
    if gpu := gpu_for(packed):
        codec.dequantize_4bit(gpu, packed, scales, quant_type, out)
    else:
        reference.dequantize_4bit(packed, scales, quant_type, out)
    return out


def plain_absmax(scales: Scales) -> Tensor:
    """One float32 scale for each block, for the operators whose schemas have no nested scales."""
    if scales.codes is None or scales.book is None or scales.offset is None:
        return scales.absmax
    return dequantize_blockwise(scales.codes, scales.absmax, scales.book, scales.group, torch.float32) + scales.offset


def decode(
    A: Tensor, scales: Scales, quant_type: str, shape: Sequence[int], dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`dequantize_4bit` for scales that may be nested, in one launch."""
    if needs_dispatcher(A):
        arguments = A, plain_absmax(scales), scales.blocksize, quant_type, shape, dtype
        if out is None:
            return dequantize_4bit(*arguments)
        dequantize_4bit_out(*arguments, out)
        return out
    return _checked_decode(A, scales, quant_type, shape, dtype, out)


def _checked_decode(
    A: Tensor, scales: Scales, quant_type: str, shape: Sequence[int], dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    packed, scales = _check_decode(A, scales, quant_type, shape, dtype)
    if out is None:
        return _decode(packed, scales, quant_type, packed.new_empty(shape, dtype=dtype))
    check_out("out", out, dtype, shape, packed.device)
    with contiguous_output(out) as buffer:
        _decode(packed, scales, quant_type, buffer)
    return out


def _fake_dequantize(
    A: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    _check_decode(A, Scales(blocksize, absmax), quant_type, shape, dtype)
    return A.new_empty(shape, dtype=dtype)


_DEQUANTIZE = "Tensor A, Tensor absmax, int blocksize, str quant_type, int[] shape, ScalarType dtype"


@operator(f"dequantize_4bit({_DEQUANTIZE}) -> Tensor", _fake_dequantize)
def dequantize_4bit(
    A: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return _checked_decode(A, Scales(blocksize, absmax), quant_type, shape, dtype, None)


@operator(f"dequantize_4bit.out({_DEQUANTIZE}, Tensor! out) -> ()", fake_out(_fake_dequantize))
def dequantize_4bit_out(
    A: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype, out: Tensor
) -> None:
    _checked_decode(A, Scales(blocksize, absmax), quant_type, shape, dtype, out)
