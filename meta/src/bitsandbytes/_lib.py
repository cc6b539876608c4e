"""`functional.lib`: the C functions of bitsandbytes that unsloth and axolotl call with raw pointers.

They take whatever ctypes would. As in C, the caller answers for the length of each buffer.

A model makes hundreds of these calls for each token, nearly always with `c_void_p` and `c_int`. Joining those as bytes
reads them all at once, and most calls have the same bytes as one for the token before, whose launch is replayed.
Anything else either fails to join or gives addresses that no launch knows, and is then read one argument at a time.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import torch

from bnb_core._torch.private import untraced
from bnb_core.backends import pointers
from bnb_core.ops.checks import BLOCK_SIZES, check_choice

_join = b"".join
_NOT_A_REPEAT = TypeError, KeyError, struct.error


def _integer(argument: Any) -> int:
    """The address or number that C would receive."""
    if type(argument) is int:
        return argument
    while hasattr(argument, "_as_parameter_"):
        argument = argument._as_parameter_
    value = None if isinstance(argument, ctypes.Array) else getattr(argument, "value", argument)
    if isinstance(value, int):
        return value
    try:
        return ctypes.cast(argument, ctypes.c_void_p).value or 0
    except ctypes.ArgumentError:
        raise ctypes.ArgumentError(
            f"functional.lib takes integers, pointers and streams, not a {type(argument).__name__}; "
            "pass get_ptr(tensor) for a tensor"
        ) from None


def _run(operation: pointers.Operation, sizes: tuple[int, ...], addresses: tuple[int, ...], stream: int) -> None:
    launch = operation.launches.get(sizes)
    if sizes[1] and not (launch and launch(*addresses, stream)):
        check_choice("blocksize", sizes[0], BLOCK_SIZES)
        operation(sizes, addresses, stream)


def _c_function(call: Callable[..., None]) -> Callable[..., None]:
    # unsloth takes a function without `restype` for a placeholder, and turns quantization off.
    vars(call).update(restype=None, argtypes=None)
    return untraced(call)


def _dequantize_8bit(dtype: torch.dtype) -> Callable[..., None]:
    operation, unpack = pointers.dequantize_8bit(dtype), struct.Struct("=4Q2iQ").unpack
    launches, replay_of = operation.launches, operation.replays.get

    def call(*arguments: Any) -> None:
        try:
            if (replay := replay_of(joined := _join(arguments))) and replay():
                return
            code, codes, absmax, out, blocksize, count, stream = unpack(joined)
            if record := launches[blocksize, count](code, codes, absmax, out, stream):
                return operation.remember(joined, record)
        except _NOT_A_REPEAT:
            pass
        code, codes, absmax, out, blocksize, count, stream = map(_integer, arguments)
        _run(operation, (blocksize, count), (code, codes, absmax, out), stream)

    return _c_function(call)


def _dequantize_nf4(dtype: torch.dtype) -> Callable[..., None]:
    operation, unpack = pointers.dequantize_nf4(dtype), struct.Struct("=3Q2iQ").unpack
    launches, replay_of = operation.launches, operation.replays.get

    def call(code: object, *arguments: Any) -> None:
        """The type fixes the values, so `code` is not read."""
        try:
            if (replay := replay_of(joined := _join(arguments))) and replay():
                return
            packed, absmax, out, blocksize, count, stream = unpack(joined)
            if record := launches[blocksize, count](packed, absmax, out, stream):
                return operation.remember(joined, record)
        except _NOT_A_REPEAT:
            pass
        packed, absmax, out, blocksize, count, stream = map(_integer, arguments)
        _run(operation, (blocksize, count), (packed, absmax, out), stream)

    return _c_function(call)


def _product(dtype: torch.dtype) -> Callable[..., None]:
    operation, unpack = pointers.multiply(dtype), struct.Struct("=3i5Q4iQ").unpack
    launches, replay_of = operation.launches, operation.replays.get

    def call(*arguments: Any) -> None:
        """out = W·x for W[n, k]. With one row of input, the strides on either side of `ldb` mean nothing."""
        try:
            if (replay := replay_of(joined := _join(arguments))) and replay():
                return
            n, rows, k, x, packed, absmax, code, out, _, ldb, _, blocksize, stream = unpack(joined)
            is_dense_row = rows == 1 and 2 * ldb == k
            if is_dense_row and (record := launches[blocksize, n, k](x, packed, absmax, code, out, stream)):
                return operation.remember(joined, record)
        except _NOT_A_REPEAT:
            pass
        n, rows, k, x, packed, absmax, code, out, _, ldb, _, blocksize, stream = map(_integer, arguments)
        if rows != 1 or ldb != (k + 1) // 2:
            raise ValueError(
                f"This product takes one row of input and a dense weight (ldb={(k + 1) // 2}), but the call gives "
                f"{rows} rows and ldb={ldb}; use matmul_4bit"
            )
        _run(operation, (blocksize, n, k), (x, packed, absmax, code, out), stream)

    return _c_function(call)


def _intel_product(product: Callable[..., None]) -> Callable[..., None]:
    def call(rows: object, n: object, *rest: object) -> None:
        """Only the order of the first two sizes differs."""
        product(n, rows, *rest)

    return _c_function(call)


cdequantize_blockwise_fp32 = _dequantize_8bit(torch.float32)
cdequantize_blockwise_fp16_nf4 = _dequantize_nf4(torch.float16)
cdequantize_blockwise_bf16_nf4 = _dequantize_nf4(torch.bfloat16)
cdequantize_blockwise_fp32_nf4 = _dequantize_nf4(torch.float32)
cgemm_4bit_inference_naive_fp16 = _product(torch.float16)
cgemm_4bit_inference_naive_bf16 = _product(torch.bfloat16)
cgemv_4bit_inference_fp16 = _intel_product(cgemm_4bit_inference_naive_fp16)
cgemv_4bit_inference_bf16 = _intel_product(cgemm_4bit_inference_naive_bf16)
