"""The operators that quantize to 4 bits and back."""

from collections.abc import Sequence
from operator import is_

import torch
from torch import Tensor

from .._released.paths import keep_old_names
from ..backends import backend_for, backend_on
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.scales import Scales
from ..formats.weight4 import Form4, Weight4
from .blockwise import dequantize_blockwise
from .checks import BLOCK_SIZES, FLOATS, check_choice, check_out, check_weight_memory, checked_weight, contiguous_output
from .library import fake_out, needs_dispatcher, operator
from .prepared import recall, remember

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
    return _quantize(A, Form4(quant_type, blocksize), quant_storage)


@operator(
    "search_4bit(Tensor A, int blocksize, str quant_type, ScalarType quant_storage) -> (Tensor, Tensor)", _fake_quantize
)
def search_4bit(A: Tensor, blocksize: int, quant_type: str, quant_storage: torch.dtype) -> tuple[Tensor, Tensor]:
    return _quantize(A, Form4(quant_type, blocksize, search=True), quant_storage)


def _quantize(A: Tensor, form: Form4, quant_storage: torch.dtype) -> tuple[Tensor, Tensor]:
    check_quantize(A, form.blocksize, form.quant_type, quant_storage)
    packed, scales, *_ = backend_for(A).quantize_4bit(A.contiguous(), form)
    if quant_storage is not torch.uint8:
        packed = packed.view(quant_storage)
    return packed.unsqueeze(1), scales.absmax


def plain_absmax(scales: Scales) -> Tensor:
    """One float32 scale for each block, for the operators whose schemas have no nested scales."""
    if scales.codes is None or scales.book is None or scales.offset is None:
        return scales.absmax
    return dequantize_blockwise(scales.codes, scales.absmax, scales.book, scales.group, torch.float32) + scales.offset


def dequantize(weight: Weight4, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The values of a weight that has no codebook of its own. Nested scales take no second launch."""
    if not needs_dispatcher(weight.packed, out):
        return _dequantize(weight, dtype, out)
    packed, scales, shape, quant_type, _ = weight
    arguments = packed, plain_absmax(scales), scales.blocksize, quant_type, list(shape), dtype
    if out is None:
        return dequantize_4bit(*arguments)
    dequantize_4bit_out(*arguments, out)
    return out


def _dequantize(weight: Weight4, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    check_choice("The result's dtype", dtype, FLOATS)
    packed, (blocksize, absmax, codes, book, offset, group), shape, quant_type, codebook = weight
    backend, operands = backend_on(device := packed.device), (packed, absmax, codes, book, offset, codebook)
    is_checked, facts = recall(absmax, "dequantize", operands, (quant_type, blocksize, group, tuple(shape)))
    if not is_checked:
        check_weight_memory(weight)
        weight = checked_weight(weight, device)
        # An operand that was copied for this call does not last.
        if all(map(is_, weight.tensors, operands)):
            remember(absmax, "dequantize", facts, True)
    if out is None:
        out = backend.new_empty(packed, shape, dtype)
        backend.dequantize_4bit(weight, out)
        return out
    check_out("out", out, dtype, shape, device)
    with contiguous_output(out) as buffer:
        backend.dequantize_4bit(weight, buffer)
    return out


def _fake_dequantize(
    A: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    check_choice("The result's dtype", dtype, FLOATS)
    checked_weight(Weight4(A, Scales(blocksize, absmax), shape, quant_type), A.device)
    return A.new_empty(shape, dtype=dtype)


_DEQUANTIZE = "Tensor A, Tensor absmax, int blocksize, str quant_type, int[] shape, ScalarType dtype"


@operator(f"dequantize_4bit({_DEQUANTIZE}) -> Tensor", _fake_dequantize)
def dequantize_4bit(
    A: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return _dequantize(Weight4(A, Scales(blocksize, absmax), shape, quant_type), dtype, None)


@operator(f"dequantize_4bit.out({_DEQUANTIZE}, Tensor! out) -> ()", fake_out(_fake_dequantize))
def dequantize_4bit_out(
    A: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype, out: Tensor
) -> None:
    _dequantize(Weight4(A, Scales(blocksize, absmax), shape, quant_type), dtype, out)


keep_old_names(__name__)
