"""`functional.lib`: the C functions of bitsandbytes that unsloth and axolotl call with raw pointers.

Arguments are ctypes values, integers or None, and the last is a stream. As in C, the caller answers for the length
of each buffer. A model makes the same few thousand calls for every token, so each is checked and bound only once.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from bnb_core._released import loose as four_bit
from bnb_core.backends import backend_for
from bnb_core.backends.cuda import codec
from bnb_core.backends.cuda.runtime.gpu import gpu_for
from bnb_core.backends.reference import blockwise
from bnb_core.formats.codebooks import BOOK_SIZE
from bnb_core.formats.scales import Scales
from bnb_core.formats.weight4 import Weight4
from bnb_core.ops.checks import BLOCK_SIZES, check_choice

from ._pointers import device_of, run_on_stream, view

_Work = Callable[[], object]


def _scales(absmax: int, count: int, blocksize: int, device: int) -> Scales:
    check_choice("blocksize", blocksize, BLOCK_SIZES)
    return Scales(blocksize, view("absmax", absmax, -(-count // blocksize), torch.float32, device))


def _dequantize_8bit(
    dtype: torch.dtype, device: int, code: int, codes: int, absmax: int, out: int, blocksize: int, count: int
) -> _Work:
    result, book = view("out", out, count, dtype, device), view("code", code, BOOK_SIZE, torch.float32, device)
    stored = view("codes", codes, count, torch.uint8, device), _scales(absmax, count, blocksize, device)
    if gpu := gpu_for(result):
        return partial(codec.dequantize_8bit, gpu, *stored, book, result)
    return partial(blockwise.dequantize_8bit, *stored, book, result)


def _dequantize_nf4(
    dtype: torch.dtype, device: int, code: int, packed: int, absmax: int, out: int, blocksize: int, count: int
) -> _Work:
    """The type fixes the values, so `code` is not read."""
    result = view("out", out, count, dtype, device)
    stored = view("packed", packed, (count + 1) // 2, torch.uint8, device), _scales(absmax, count, blocksize, device)
    if gpu := gpu_for(result):
        return partial(codec.dequantize_4bit, gpu, Weight4(*stored, (count,), "nf4"), result)
    return partial(four_bit.dequantize_4bit, *stored, "nf4", result)


def _product(
    dtype: torch.dtype, device: int, n: int, rows: int, k: int, x: int, packed: int, absmax: int, code: int, out: int,
    lda: int, ldb: int, ldc: int, blocksize: int,
) -> _Work:  # fmt: skip
    """out = W·x for W[n, k]. With one row of input, `lda` and `ldc` mean nothing."""
    if rows != 1 or ldb != (k + 1) // 2:
        raise ValueError(
            f"This product takes one row of input and a dense weight (ldb={(k + 1) // 2}), but the call gives "
            f"{rows} rows and ldb={ldb}; use matmul_4bit"
        )
    result, book = view("out", out, n, dtype, device), view("code", code, 16, torch.float32, device)
    vector, weight = view("x", x, k, dtype, device), view("packed", packed, (n * k + 1) // 2, torch.uint8, device)
    # An explicit book replaces the type's values, so any type will do.
    arguments = vector, weight, _scales(absmax, n * k, blocksize, device), n, k, "nf4", None, book
    if gpu_for(result):
        whole = Weight4(weight, arguments[2], (n, k), "nf4", book)
        product: Callable[..., torch.Tensor] = backend_for(result).prepare_matmul4(vector, whole)
        run = partial(product, vector, whole, None, None)
        return (lambda: result.copy_(run())) if out % 8 else partial(run, result)
    return lambda: result.copy_(four_bit.linear_4bit(*arguments))


def _c_function(bind: Callable[..., _Work], dtype: torch.dtype, out_at: int, count_at: int) -> Callable[..., None]:
    """`out_at` and `count_at` are the positions of the result's address and of its number of elements."""
    bound = lru_cache(maxsize=1 << 13)(partial(bind, dtype))

    def call(*arguments: Any) -> None:
        *values, stream = [getattr(argument, "value", argument) or 0 for argument in arguments]
        if values[count_at]:
            # Asked every time, since a freed address can come back on another device.
            device = device_of(values[out_at])
            run_on_stream(bound(device, *values), stream, device)

    # unsloth takes a function without `restype` for a placeholder, and turns quantization off.
    vars(call).update(restype=None, argtypes=None)
    return call


cdequantize_blockwise_fp32 = _c_function(_dequantize_8bit, torch.float32, out_at=3, count_at=5)
cdequantize_blockwise_fp16_nf4 = _c_function(_dequantize_nf4, torch.float16, out_at=3, count_at=5)
cdequantize_blockwise_bf16_nf4 = _c_function(_dequantize_nf4, torch.bfloat16, out_at=3, count_at=5)
cdequantize_blockwise_fp32_nf4 = _c_function(_dequantize_nf4, torch.float32, out_at=3, count_at=5)
cgemm_4bit_inference_naive_fp16 = _c_function(_product, torch.float16, out_at=7, count_at=0)
cgemm_4bit_inference_naive_bf16 = _c_function(_product, torch.bfloat16, out_at=7, count_at=0)
