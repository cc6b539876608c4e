"""The operators that multiply by a 4-bit weight."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends.cuda.matmul4 import launch as matmul4
from ..backends.cuda.runtime.gpu import gpu_for
from ..backends.reference import four_bit as reference
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.scales import Scales
from .checks import FLOATS, check_choice, check_memory, checked, checked_packed, checked_scales, copy_into
from .four_bit import plain_absmax
from .library import PLAIN_DISPATCH, fake_out, needs_dispatcher, operator
from .prepared import key_of, recall, remember

# The second-level block size of 4-bit states, which `gemm_4bit` takes for granted.
NESTED_BLOCKSIZE = 256


def check_shapes(x: Tensor, shape: Sequence[int]) -> None:
    sizes = x.shape
    if len(shape) != 2 or shape[0] < 0 or not sizes or sizes[-1] != shape[1]:
        raise ValueError(
            f"An input of shape {tuple(sizes)} does not fit a weight of shape {tuple(shape)}: "
            "the weight must be (out_features, in_features), and the input's last size in_features"
        )


def _check(
    x: Tensor, packed: Tensor, scales: Scales, shape: Sequence[int], quant_type: str, bias: Tensor | None
) -> tuple[Tensor, Scales, Tensor | None]:
    """The packed weight, its scales and the bias, as the kernels need them."""
    dtype, device = x.dtype, x.device
    if dtype not in FLOATS or quant_type not in FOUR_BIT_TYPES:
        check_choice("The input's dtype", dtype, FLOATS)
        check_choice("quant_type", quant_type, FOUR_BIT_TYPES)
    check_shapes(x, shape)
    count = shape[0] * shape[1]
    if bias is not None:
        bias = checked("bias", bias, dtype, shape[0], device)
    return checked_packed(packed, count, device), checked_scales(scales, count, device), bias


def _product(
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    shape: Sequence[int],
    quant_type: str,
    bias: Tensor | None,
    book: Tensor | None = None,
) -> Tensor:
    x, gpu = x.contiguous(), gpu_for(x)
    if gpu:
        blocksize, absmax, codes, scale_book, offset, group = scales
        operands = packed, absmax, codes, scale_book, offset, bias, book
        key = key_of(gpu, x, operands, quant_type, blocksize, group, *shape)
        product: Callable[[Tensor], Tensor] | None = recall(key)
        if product:
            return product(x)

    packed, scales, bias = _check(x, packed, scales, shape, quant_type, bias)
    check_memory("The packed tensor", packed)
    if not gpu:
        return reference.linear_4bit(x, packed, scales, shape[0], shape[1], quant_type, bias, book)
    arguments = gpu, x, packed, scales, shape[0], shape[1], quant_type, bias
    if not (product := matmul4.prepare(*arguments, book)):
        return matmul4.by_gemm(*arguments)
    remember(key, product, operands)
    return product(x)


def linear(
    x: Tensor, packed: Tensor, scales: Scales, shape: Sequence[int], quant_type: str, bias: Tensor | None
) -> Tensor:
    """`gemm_4bit` with its scales in one piece."""
    if not needs_dispatcher(x) and type(packed).__torch_dispatch__ is PLAIN_DISPATCH:
        return _product(x, packed, scales, shape, quant_type, bias)
    if scales.group != NESTED_BLOCKSIZE:
        scales = Scales(scales.blocksize, plain_absmax(scales))
    blocksize, absmax, codes, book, offset, _ = scales
    y: Tensor = torch.ops.bnb_core.gemm_4bit(x, packed, shape, absmax, blocksize, quant_type, bias, codes, book, offset)
    return y


def _fake_gemm(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    _check(A, B, Scales(blocksize, absmax, absmax_8bit, absmax_code, absmax_offset), shapeB, quant_type, bias)
    return A.new_empty((*A.shape[:-1], shapeB[0]))


@operator(
    "gemm_4bit(Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, str quant_type, Tensor? bias=None, "
    "Tensor? absmax_8bit=None, Tensor? absmax_code=None, Tensor? absmax_offset=None) -> Tensor",
    _fake_gemm,
)
def gemm_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    """A·Bᵀ + bias. With nested scales, `absmax` is the second level."""
    return _product(A, B, Scales(blocksize, absmax, absmax_8bit, absmax_code, absmax_offset), shapeB, quant_type, bias)


# An explicit book replaces the type's values, so any type will do.
_ANY_TYPE = "nf4"
_GEMV = "Tensor A, Tensor B, int[] shapeB, Tensor absmax, Tensor code, int blocksize"


def _checked_book(code: Tensor, A: Tensor) -> Tensor:
    return checked("code", code, torch.float32, 16, A.device)


def _fake_gemv(A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int) -> Tensor:
    _checked_book(code, A)
    return _fake_gemm(A, B, shapeB, absmax, blocksize, _ANY_TYPE)


@operator(f"gemv_4bit({_GEMV}) -> Tensor", _fake_gemv)
def gemv_4bit(A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int) -> Tensor:
    """A·Bᵀ, where B's codes stand for the 16 values of `code`."""
    return _product(A, B, Scales(blocksize, absmax), shapeB, _ANY_TYPE, None, _checked_book(code, A))


@operator(f"gemv_4bit.out({_GEMV}, Tensor! out) -> ()", fake_out(_fake_gemv))
def gemv_4bit_out(
    A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int, out: Tensor
) -> None:
    copy_into("out", out, gemv_4bit(A, B, shapeB, absmax, code, blocksize))
