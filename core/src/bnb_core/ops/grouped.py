"""The operator that multiplies groups of rows, each by its own expert in a stack of 4-bit weights."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..backends.cuda.matmul4 import launch as matmul4
from ..backends.cuda.runtime.gpu import gpu_for
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.scales import Scales
from .checks import FLOATS, check_choice, check_memory, checked, checked_packed, checked_scales, element_count
from .four_bit import decode, plain_absmax
from .library import operator
from .matmul4 import linear
from .prepared import key_of, recall, remember


def check_stack(shape: Sequence[int], blocksize: int) -> None:
    if len(shape) != 3 or shape[0] < 1:
        raise ValueError(f"A stack of experts must be (experts, out_features, in_features), but it is {tuple(shape)}")
    if shape[1] * shape[2] % blocksize:
        raise ValueError(
            f"Each expert must hold whole blocks, but {shape[1]} x {shape[2]} weights are no multiple of {blocksize}; "
            "use a smaller blocksize"
        )


def _check(
    A: Tensor, B: Tensor, shape: Sequence[int], starts: Tensor, quant_type: str, transposed: bool, scales: Scales
) -> tuple[Tensor, Tensor, Scales]:
    check_choice("The input's dtype", A.dtype, FLOATS)
    check_choice("quant_type", quant_type, FOUR_BIT_TYPES)
    count, device = element_count("The stack's shape", shape), A.device
    scales = checked_scales(scales, count, device)
    check_stack(shape, scales.blocksize)
    width = shape[1] if transposed else shape[2]
    if A.ndim != 2 or A.shape[1] != width:
        raise ValueError(f"The input must be (rows, {width}) for experts of {tuple(shape)}, but it is {tuple(A.shape)}")
    return checked_packed(B, count, device), checked("starts", starts, torch.int32, shape[0] - 1, device), scales


def _experts(packed: Tensor, scales: Scales, starts: Tensor, rows: int) -> Iterator[tuple[slice, Tensor, Scales]]:
    """The rows, packed weight and scales of each expert that has rows. This waits for the device."""
    bounds = [0, *starts.view(-1).tolist(), rows]
    if bounds != sorted(bounds):
        raise ValueError(f"starts must ascend from 0 to the input's {rows} rows, but it is {bounds[1:-1]}")
    stack = packed.view(-1).view(torch.uint8).view(len(bounds) - 1, -1)
    if scales.codes is not None and scales.codes.numel() // len(stack) % scales.group:
        scales = Scales(scales.blocksize, plain_absmax(scales))
    absmax = scales.absmax.view(len(stack), -1)
    for expert, (first, end) in enumerate(itertools.pairwise(bounds)):
        if first < end:
            codes = None if scales.codes is None else scales.codes.view(len(stack), -1)[expert]
            yield slice(first, end), stack[expert], scales._replace(absmax=absmax[expert], codes=codes)


def _fake(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    starts: Tensor,
    quant_type: str,
    transposed: bool,
    blocksize: int,
    absmax: Tensor,
    codes: Tensor | None = None,
    book: Tensor | None = None,
    offset: Tensor | None = None,
    group: int = 256,
) -> Tensor:
    _check(A, B, shapeB, starts, quant_type, transposed, Scales(blocksize, absmax, codes, book, offset, group))
    return A.new_empty((A.shape[0], shapeB[2] if transposed else shapeB[1]))


@operator(
    "grouped_gemm_4bit(Tensor A, Tensor B, int[] shapeB, Tensor starts, str quant_type, bool transposed, "
    "int blocksize, Tensor absmax, Tensor? codes=None, Tensor? book=None, Tensor? offset=None, "
    "int group=256) -> Tensor",
    _fake,
)
def grouped_gemm_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    starts: Tensor,
    quant_type: str,
    transposed: bool,
    blocksize: int,
    absmax: Tensor,
    codes: Tensor | None = None,
    book: Tensor | None = None,
    offset: Tensor | None = None,
    group: int = 256,
) -> Tensor:
    """Multiply the e-th piece of `A.tensor_split(starts)` by B[e]ᵀ, or by B[e] if `transposed`.

    The arguments from `blocksize` on are a `Scales`.
    """
    A, gpu = A.contiguous(), None if transposed else gpu_for(A)
    operands = B, absmax, codes, book, offset, starts
    # `starts` is new at every step, but the allocator soon gives it the same addresses again.
    key = key_of(gpu, A, operands, quant_type, blocksize, group, *shapeB) if gpu else ()
    product: Callable[[Tensor], Tensor] | None = recall(key)
    if product:
        return product(A)

    scales = Scales(blocksize, absmax, codes, book, offset, group)
    packed, starts, scales = _check(A, B, shapeB, starts, quant_type, transposed, scales)
    check_memory("The packed tensor", packed)
    _, n, k = shapeB
    if gpu and (product := matmul4.prepare(gpu, A, packed, scales, n, k, quant_type, None, starts=starts)):
        remember(key, product, operands)
        return product(A)
    A = A.detach()
    out = A.new_empty((A.shape[0], k if transposed else n))
    for rows, weight, own_scales in _experts(packed, scales, starts, A.shape[0]):
        if transposed:
            torch.mm(A[rows], decode(weight, own_scales, quant_type, (n, k), A.dtype), out=out[rows])
        else:
            out[rows] = linear(A[rows], weight, own_scales, (n, k), quant_type, None)
    return out
