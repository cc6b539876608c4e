"""The product with a 4-bit weight, and its operators."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from torch import Tensor, is_grad_enabled

from .._released.paths import keep_old_names
from ..backends import backend_on
from ..backends.reference.composed import rotated_product
from ..formats.scales import Scales
from ..formats.weight4 import Epilogue, Weight4
from .checks import check_memory, check_weight_memory, copy_into
from .four_bit import plain_absmax
from .gradients import Derivative, differentiable
from .library import fake_out, needs_dispatcher, operator
from .matmul4_checks import check_shapes as check_shapes
from .matmul4_checks import check_stack as check_stack
from .matmul4_checks import checked_operands
from .prepared import recall, remember

# The second-level block size of 4-bit states, which `gemm_4bit` takes for granted.
NESTED_BLOCKSIZE = 256
# An explicit codebook replaces the type's values, so any type will do.
_ANY_TYPE = "nf4"
_log = logging.getLogger("bnb_core")
# Makes a named tuple in half the time of its own constructor.
_new = tuple.__new__

P = ParamSpec("P")
# The arguments of `matmul4`.
_Call = (
    tuple[Tensor, Weight4, Tensor | None, bool, Tensor | None] | tuple[Tensor, Weight4, Tensor | None, bool, None, bool]
)


def matmul4(
    x: Tensor, weight: Weight4, bias: Tensor | None = None, transposed: bool = False, starts: Tensor | None = None,
    int8: bool = False,
) -> Tensor:  # fmt: skip
    """x·Wᵀ + bias, or x·W + bias if `transposed`, with gradients for `x` and the bias.

    With `starts`, W is a stack, the e-th piece of `x.tensor_split(starts)` goes to W[e], and there is no bias.
    `int8` permits rounding to 8 bits, here and in the input's gradient.
    """
    if starts is not None and (bias is not None or weight.codebook is not None):
        raise ValueError("A product with a stack of experts takes no codebook, and no bias; add that to its result")
    if needs_dispatcher(x, weight.packed, bias):
        return _by_operator(x, weight, bias, transposed, starts, int8)
    if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y: Tensor = differentiable(_flat, _FLAT, x, bias, transposed, starts, int8, *_flatten(weight))
        return y
    return _product(x, weight, bias, transposed, starts, int8)


def _product(
    x: Tensor, weight: Weight4, bias: Tensor | None, transposed: bool, starts: Tensor | None, int8: bool = False
) -> Tensor:
    """This is most of a small layer's host time."""
    packed, (blocksize, absmax, codes, book, offset, group), shape, quant_type, codebook = weight
    x, device, dtype, sizes = x.contiguous(), x.device, x.dtype, x.shape
    backend, epilogue = backend_on(device), None
    if bias is not None:
        if bias.dtype is not dtype and bias.dtype not in backend.bias_dtypes:
            check_memory("bias", bias)
            bias = bias.to(dtype)
        epilogue = _new(Epilogue, (bias,))
    operands = packed, absmax, codes, book, offset, codebook, bias
    routing = starts if starts is None else (starts.numel(), starts.dtype, starts.device, len(sizes))
    settings = backend, device, dtype, sizes and sizes[-1], routing, int8, quant_type, blocksize, group, tuple(shape)
    product, facts = recall(absmax, transposed, operands, settings)
    if product is None or not x.data_ptr():
        check_weight_memory(weight)
        for name, tensor in ("The input", x), ("bias", bias), ("starts", starts):
            check_memory(name, tensor)
        weight, dense_bias = checked_operands(x, weight, bias, transposed, starts)
        epilogue = None if dense_bias is None else Epilogue(dense_bias)
        product = backend.prepare_matmul4(x, weight, transposed=transposed, starts=starts, epilogue=epilogue, int8=int8)
        if int8:
            product = functools.partial(rotated_product, backend, transposed, product)
        # An operand that was copied for this call does not last.
        if all(dense is given for dense, given in zip((*weight.tensors, dense_bias), operands, strict=True)):
            remember(absmax, transposed, facts, product)
        if not transposed and _log.isEnabledFor(logging.DEBUG):
            _log.debug(
                "4-bit %s by %s: %s", tuple(shape), tuple(sizes), backend.route_matmul4(x, weight, starts=starts)
            )
    y: Tensor = product(x, weight, starts if starts is None else starts.contiguous(), epilogue)
    return y


# Autograd and the operators see only tensors that are arguments of their own, so they take a weight in pieces.


def _flatten(weight: Weight4) -> tuple[Any, ...]:
    return weight.packed, weight.shape, weight.quant_type, weight.codebook, *weight.scales


def _joined(packed: Tensor, shape: Sequence[int], quant_type: str, codebook: Tensor | None, *scales: Any) -> Weight4:
    return Weight4(packed, Scales(*scales), shape, quant_type, codebook)


def _flat(x: Tensor, bias: Tensor | None, transposed: bool, starts: Tensor | None, int8: bool, *weight: Any) -> Tensor:
    return _product(x, _joined(*weight), bias, transposed, starts, int8)


def _flat_derivative(
    v: Tensor, back: bool, bias: None, transposed: bool, starts: Tensor | None, int8: bool, *weight: Any
) -> Tensor:
    return matmul4(v, _joined(*weight), None, transposed != back, starts, int8)


_FLAT = Derivative(_flat_derivative, bias=1)


def _by_operator(
    x: Tensor, weight: Weight4, bias: Tensor | None, transposed: bool, starts: Tensor | None, int8: bool
) -> Tensor:
    packed, scales, shape, quant_type, codebook = weight
    shape = list(shape)
    if starts is not None:
        return grouped_gemm_4bit(x, packed, shape, starts, quant_type, transposed, *scales)
    if int8 and codebook is None:
        return gemm_4bit_int8(x, packed, shape, quant_type, bias, transposed, *scales)
    if transposed:
        return gemm_4bit_transposed(x, packed, shape, quant_type, bias, codebook, *scales)
    if codebook is not None:
        y = gemv_4bit(x, packed, shape, plain_absmax(scales), codebook, scales.blocksize)
        return y if bias is None else y + bias.to(y.dtype)
    if scales.group != NESTED_BLOCKSIZE:
        scales = Scales(scales.blocksize, plain_absmax(scales))
    return gemm_4bit(x, packed, shape, scales.absmax, scales.blocksize, quant_type, bias, *scales[2:5])


def _operator(
    schema: str, bias: int | None = None, rowwise: bool = True
) -> Callable[[Callable[P, _Call]], Callable[P, Tensor]]:
    """Make an operator of a function that turns its arguments into those of `matmul4`."""

    def decorate(parse: Callable[..., _Call]) -> Callable[..., Tensor]:
        def linear_part(v: Tensor, back: bool, *args: Any) -> Tensor:
            _, weight, _, transposed, *rest = parse(v, *args)
            return matmul4(v, weight, None, transposed != back, *rest)

        traits = {"derivative": Derivative(linear_part, bias), "rowwise": rowwise, "is_product": True}
        register = operator(schema, lambda *args: _fake(*parse(*args)), **traits)
        return register(functools.wraps(parse)(lambda *args: _product(*parse(*args))))

    return decorate


def _fake(
    x: Tensor, weight: Weight4, bias: Tensor | None, transposed: bool, starts: Tensor | None, int8: bool = False
) -> Tensor:
    checked_operands(x, weight, bias, transposed, starts)
    return x.new_empty((*x.shape[:-1], weight.shape[-1 if transposed else -2]))


_GEMV = "Tensor A, Tensor B, int[] shapeB, Tensor absmax, Tensor code, int blocksize"
# The fields of `Scales`.
_SCALES = "int blocksize, Tensor absmax, Tensor? codes=None, Tensor? book=None, Tensor? offset=None, int group=256"


@_operator(
    "gemm_4bit(Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, str quant_type, Tensor? bias=None, "
    "Tensor? absmax_8bit=None, Tensor? absmax_code=None, Tensor? absmax_offset=None) -> Tensor",
    bias=6,
)
def gemm_4bit(
    A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, blocksize: int, quant_type: str,
    bias: Tensor | None = None, absmax_8bit: Tensor | None = None, absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> _Call:  # fmt: skip
    """A·Bᵀ + bias. With nested scales, `absmax` is the second level."""
    scales = Scales(blocksize, absmax, absmax_8bit, absmax_code, absmax_offset)
    return A, Weight4(B, scales, shapeB, quant_type), bias, False, None


@_operator(
    "gemm_4bit_transposed(Tensor A, Tensor B, int[] shapeB, str quant_type, Tensor? bias, Tensor? code, "
    f"{_SCALES}) -> Tensor",
    bias=4,
)
def gemm_4bit_transposed(
    A: Tensor, B: Tensor, shapeB: Sequence[int], quant_type: str, bias: Tensor | None, code: Tensor | None, *scales: Any
) -> _Call:
    """A·B + bias, which carries a gradient back through the other products."""
    return A, Weight4(B, Scales(*scales), shapeB, quant_type, code), bias, True, None


@_operator(
    "gemm_4bit_int8(Tensor A, Tensor B, int[] shapeB, str quant_type, Tensor? bias, bool transposed, "
    f"{_SCALES}) -> Tensor",
    bias=4,
)
def gemm_4bit_int8(
    A: Tensor, B: Tensor, shapeB: Sequence[int], quant_type: str, bias: Tensor | None, transposed: bool, *scales: Any
) -> _Call:
    """A·Bᵀ + bias, or A·B + bias if `transposed`, with permission to round to 8 bits."""
    return A, Weight4(B, Scales(*scales), shapeB, quant_type), bias, transposed, None, True


@_operator(
    "grouped_gemm_4bit(Tensor A, Tensor B, int[] shapeB, Tensor starts, str quant_type, bool transposed, "
    f"{_SCALES}) -> Tensor",
    rowwise=False,
)
def grouped_gemm_4bit(
    A: Tensor, B: Tensor, shapeB: Sequence[int], starts: Tensor, quant_type: str, transposed: bool, blocksize: int,
    absmax: Tensor, codes: Tensor | None = None, book: Tensor | None = None, offset: Tensor | None = None,
    group: int = 256,
) -> _Call:  # fmt: skip
    """Multiply the e-th piece of `A.tensor_split(starts)` by B[e]ᵀ, or by B[e] if `transposed`."""
    scales = Scales(blocksize, absmax, codes, book, offset, group)
    return A, Weight4(B, scales, shapeB, quant_type), None, transposed, starts


@_operator(f"gemv_4bit({_GEMV}) -> Tensor")
def gemv_4bit(A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int) -> _Call:
    """A·Bᵀ, where B's codes stand for the 16 values of `code`."""
    return A, Weight4(B, Scales(blocksize, absmax), shapeB, _ANY_TYPE, code), None, False, None


def _fake_gemv(A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int) -> Tensor:
    return _fake(A, Weight4(B, Scales(blocksize, absmax), shapeB, _ANY_TYPE, code), None, False, None)


@operator(f"gemv_4bit.out({_GEMV}, Tensor! out) -> ()", fake_out(_fake_gemv))
def gemv_4bit_out(
    A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int, out: Tensor
) -> None:
    copy_into("out", out, gemv_4bit(A.detach(), B, shapeB, absmax, code, blocksize))


keep_old_names(__name__)
