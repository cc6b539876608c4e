"""`functional.lib`: the C functions of bitsandbytes that unsloth and axolotl call with raw pointers.

Arguments are ctypes values, integers or None. As in C, the caller answers for the length of each buffer. Views
are made with the lengths that the sizes imply, so the operators' checks would add only host time.
"""

from collections.abc import Callable
from typing import Any

import torch

from bnb_core.codebooks import BOOK_SIZE, shared_book
from bnb_core.cuda import codec, matmul4
from bnb_core.cuda.gpu import gpu_for
from bnb_core.ops.checks import BLOCK_SIZES, check_choice
from bnb_core.reference import blockwise, four_bit
from bnb_core.scales import Scales

from ._pointers import device_of, on_stream, view


def _scales(absmax: int, count: int, blocksize: int, device: int) -> Scales:
    check_choice("blocksize", blocksize, BLOCK_SIZES)
    return Scales(blocksize, view("absmax", absmax, -(-count // blocksize), torch.float32, device))


def _dequantize_8bit(
    dtype: torch.dtype, code: int, codes: int, absmax: int, out: int, blocksize: int, count: int, stream: int
) -> None:
    if not count:
        return
    device = device_of(out)
    result = view("out", out, count, dtype, device)
    book = view("code", code, BOOK_SIZE, torch.float32, device) if code else shared_book("signed", result.device)
    arguments = view("codes", codes, count, torch.uint8, device), _scales(absmax, count, blocksize, device), book
    with on_stream(stream, device):
        if gpu := gpu_for(result):
            codec.dequantize_8bit(gpu, *arguments, result)
        else:
            blockwise.dequantize_8bit(*arguments, result)


def _dequantize_nf4(
    dtype: torch.dtype, code: int, packed: int, absmax: int, out: int, blocksize: int, count: int, stream: int
) -> None:
    """The type fixes the values, so `code` is not read."""
    if not count:
        return
    device = device_of(out)
    result = view("out", out, count, dtype, device)
    arguments = view("packed", packed, (count + 1) // 2, torch.uint8, device), _scales(absmax, count, blocksize, device)
    with on_stream(stream, device):
        if gpu := gpu_for(result):
            codec.dequantize_4bit(gpu, *arguments, "nf4", result)
        else:
            four_bit.dequantize_4bit(*arguments, "nf4", result)


def _product(
    dtype: torch.dtype, n: int, rows: int, k: int, x: int, packed: int, absmax: int, code: int, out: int,
    lda: int, ldb: int, ldc: int, blocksize: int, stream: int,
) -> None:  # fmt: skip
    """out = W·x for W[n, k]. With one row of input, `lda` and `ldc` mean nothing."""
    if rows != 1 or ldb != (k + 1) // 2:
        raise ValueError(
            f"This product takes one row of input and a dense weight (ldb={(k + 1) // 2}), but the call gives "
            f"{rows} rows and ldb={ldb}; use matmul_4bit"
        )
    if not n:
        return
    device = device_of(out)
    result, book = view("out", out, n, dtype, device), view("code", code, 16, torch.float32, device)
    vector, weight = view("x", x, k, dtype, device), view("packed", packed, (n * k + 1) // 2, torch.uint8, device)
    # An explicit book replaces the type's values, so any type will do.
    arguments = vector, weight, _scales(absmax, n * k, blocksize, device), n, k, "nf4", None, book
    with on_stream(stream, device):
        gpu = gpu_for(result)
        result.copy_(matmul4.linear_4bit(gpu, *arguments) if gpu else four_bit.linear_4bit(*arguments))


def _c_function(function: Callable[..., None], dtype: torch.dtype) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        function(dtype, *[getattr(argument, "value", argument) or 0 for argument in arguments])

    # unsloth takes a function without `restype` for a placeholder, and turns quantization off.
    vars(call).update(restype=None, argtypes=None)
    return call


cdequantize_blockwise_fp32 = _c_function(_dequantize_8bit, torch.float32)
cdequantize_blockwise_fp16_nf4 = _c_function(_dequantize_nf4, torch.float16)
cdequantize_blockwise_bf16_nf4 = _c_function(_dequantize_nf4, torch.bfloat16)
cdequantize_blockwise_fp32_nf4 = _c_function(_dequantize_nf4, torch.float32)
cgemm_4bit_inference_naive_fp16 = _c_function(_product, torch.float16)
cgemm_4bit_inference_naive_bf16 = _c_function(_product, torch.bfloat16)
