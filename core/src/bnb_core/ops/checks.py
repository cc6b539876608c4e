"""Argument checks. Kernels get raw pointers, so whatever passes these must be safe to launch with."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..formats.codebooks import BOOK_SIZE
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.scales import Scales
from ..formats.weight4 import Weight4

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# The block sizes that kernels take.
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    """Refuse a dtype, a size or a name that is not `allowed`."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but it is {value!r}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise RuntimeError(
            f"{name} is on {tensor.device}, but the other tensors are on {device}; move them to one device with .to()"
        )


def check_memory(name: str, tensor: Tensor | None) -> None:
    """Refuse a tensor that only wraps others, or whose storage was released, as sharding and offloading do."""
    if tensor is None or tensor.layout is not torch.strided:
        return
    stored = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    # An expanded tensor needs less than its size, but never nothing.
    if stored < tensor.nbytes and not tensor.is_meta and (tensor.is_contiguous() or not stored):
        raise RuntimeError(
            f"{name}, a {type(tensor).__name__}, has no memory of its own: it wraps other tensors, or its storage was "
            "released. Pass the plain tensor that holds its data"
        )


def check_weight_memory(weight: Weight4) -> None:
    check_memory("The packed tensor", weight.packed)
    for tensor in *weight.scales[1:5], weight.codebook:
        if tensor is not None:
            check_memory("A tensor of the quantization state", tensor)


def whole_blocksize(blocksize: int) -> int:
    """Python's own int for a block size that may be NumPy's or a float, which neither JSON nor a launch takes."""
    if isinstance(blocksize, int):
        return blocksize
    check_choice("blocksize", blocksize, BLOCK_SIZES)
    return int(blocksize)


def element_count(name: str, shape: Sequence[int]) -> int:
    """The number of elements in a stated shape."""
    if shape and min(shape) < 0:
        raise ValueError(f"{name} must not have a negative size, but it is {tuple(shape)}")
    return math.prod(shape)


def checked(name: str, tensor: Tensor, dtype: torch.dtype, length: int, device: torch.device) -> Tensor:
    """An input of `length` elements in any shape, made contiguous."""
    if tensor.dtype is not dtype or tensor.numel() != length or tensor.device != device:
        check_device(name, tensor, device)
        raise ValueError(
            f"{name} must hold {length} elements of {dtype} to match the other arguments, "
            f"but it holds {tensor.numel()} of {tensor.dtype}"
        )
    return tensor.contiguous()


def checked_scales(scales: Scales, count: int, device: torch.device) -> Scales:
    """The scales of `count` elements, made contiguous."""
    blocksize, absmax, codes, book, offset, group = scales
    if blocksize not in BLOCK_SIZES or group not in BLOCK_SIZES:
        check_choice("blocksize", blocksize, BLOCK_SIZES)
        check_choice("The nested blocksize", group, BLOCK_SIZES)
    blocks = (count + blocksize - 1) // blocksize
    if codes is None or book is None or offset is None:
        if not (codes is None and book is None and offset is None):
            raise ValueError("Nested scales need their 8-bit codes, their code book and their offset; pass all or none")
        dense = checked("absmax", absmax, torch.float32, blocks, device)
        return scales if dense is absmax else Scales(blocksize, dense)
    dense_codes = checked("absmax", codes, torch.uint8, blocks, device)
    dense = checked("The nested absmax", absmax, torch.float32, (blocks + group - 1) // group, device)
    dense_book = checked("The nested code book", book, torch.float32, BOOK_SIZE, device)
    # Clients cast the offset along with a model.
    wide = offset.float() if offset.dtype is not torch.float32 and offset.is_floating_point() else offset
    checked("The nested offset", wide, torch.float32, 1, device)
    if dense is absmax and dense_codes is codes and dense_book is book and wide is offset:
        return scales
    return Scales(blocksize, dense, dense_codes, dense_book, wide, group)


def checked_packed(packed: Tensor, count: int, device: torch.device) -> Tensor:
    """`count` 4-bit codes in any dtype, made contiguous."""
    stored = packed.numel() * packed.element_size()
    if stored != (count + 1) // 2 or packed.device != device:
        check_device("The packed tensor", packed, device)
        raise ValueError(
            f"The stated shape has {count} elements, which pack into {(count + 1) // 2} bytes, but the packed tensor "
            f"has {stored}; pass the quantization state that was made with it"
        )
    return packed.contiguous()


def checked_weight(weight: Weight4, device: torch.device) -> Weight4:
    """A weight whose parts agree with each other, made contiguous."""
    packed, scales, shape, quant_type, codebook = weight
    check_choice("quant_type", quant_type, FOUR_BIT_TYPES)
    count = element_count("shape", shape)
    if codebook is not None:
        codebook = checked("code", codebook, torch.float32, 16, device)
    packed, scales = checked_packed(packed, count, device), checked_scales(scales, count, device)
    return Weight4(packed, scales, shape, quant_type, codebook)


def check_out(name: str, out: Tensor, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> None:
    """Check a tensor that is to receive a result. It may have any strides: see `contiguous_output`."""
    check_device(name, out, device)
    if out.dtype is not dtype or out.shape != tuple(shape):
        raise ValueError(
            f"{name} must have the result's shape {tuple(shape)} and dtype {dtype}, "
            f"but it has {tuple(out.shape)} and {out.dtype}"
        )


def copy_into(name: str, out: Tensor | None, result: Tensor) -> Tensor:
    """`result`, in the caller's tensor for it if there is one."""
    if out is None:
        return result
    check_out(name, out, result.dtype, result.shape, result.device)
    return out.copy_(result)


@contextmanager
def contiguous_output(out: Tensor) -> Iterator[Tensor]:
    """Memory that a kernel can write, and that ends up in `out`."""
    check_memory("out", out)
    if out.is_contiguous():
        yield out
        if not out.is_inference():
            increment_version(out)  # autograd must learn of the change, as it does of any in-place operation
    else:
        buffer = torch.empty_like(out, memory_format=torch.contiguous_format)
        yield buffer
        out.copy_(buffer)
