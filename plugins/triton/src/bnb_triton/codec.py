"""Launches the codecs, and decodes rows of a table."""

import math
from typing import Any

import torch
from torch import Tensor

from bnb_core.formats.scales import Scales
from bnb_core.formats.sizes import ceil_div
from bnb_core.formats.weight4 import Form4, Weight4
from bnb_core.formats.weight8 import Weight8

from .kernels import blocks, codec
from .kernels.four_bit_types import KINDS
from .launcher import Launcher

# A fused multiply-add would round once where the reference rounds twice.
EXACT = {"enable_fp_fusion": False}
_CHECKED = {"debug": True, "sanitize_overflow": False}
_TILE, _DECODED_TILE, _ROW_TILE, _SEARCH_PART = 2048, 4096, 512, 16


def _scale_arguments(scales: Scales) -> tuple[Any, ...]:
    shifts = (int(size).bit_length() - 1 for size in (scales.blocksize, scales.group))
    return scales.absmax, scales.codes, scales.book, scales.offset, *shifts


def weight_arguments(weight: Weight4) -> tuple[Any, ...]:
    """Its bytes, its codebook if it has one, and its scales."""
    packed = weight.packed
    if packed.dtype is not torch.uint8:
        packed = packed.detach().view(-1).view(torch.uint8)
    return packed, weight.codebook, *_scale_arguments(weight.scales)


def quantize_4bit(launch: Launcher, x: Tensor, form: Form4) -> Weight4:
    count, blocksize = x.numel(), int(form.blocksize)
    packed, tile = x.new_empty(ceil_div(count, 2), dtype=torch.uint8), max(_TILE, blocksize)
    absmax = x.new_empty(ceil_div(count, blocksize), dtype=torch.float32)
    launch(
        codec.quantize_4bit, (ceil_div(count, tile), 1, 1), x, count, packed, len(packed), absmax,
        KIND=KINDS[form.quant_type], BLOCK=blocksize, TILE=tile, **EXACT,
    )  # fmt: skip
    return Weight4(packed, Scales(form.blocksize, absmax), x.shape, form.quant_type)


def quantize_8bit(launch: Launcher, x: Tensor, codebook: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    count, tile = x.numel(), max(_TILE, int(blocksize))
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    absmax = x.new_empty(ceil_div(count, int(blocksize)), dtype=torch.float32)
    launch(
        codec.quantize_8bit, (ceil_div(count, tile), 1, 1), x, count, search_tables(launch, codebook), codes, absmax,
        BLOCK=int(blocksize), TILE=tile, num_warps=8, **EXACT,
    )  # fmt: skip
    return codes, absmax


def dequantize_4bit(launch: Launcher, weight: Weight4, out: Tensor, first: int = 0) -> None:
    """As many elements as `out` has, from `first` on, which is a multiple of 32."""
    packed, *rest = weight_arguments(weight)
    size = ceil_div(first + out.numel(), 2)
    _dequantize(launch, (packed, size, *rest, first), out, KIND=KINDS[weight.quant_type], BITS=4)


def dequantize_8bit(launch: Launcher, codes: Tensor, scales: Scales, codebook: Tensor, out: Tensor) -> None:
    _dequantize(launch, (codes, out.numel(), codebook, *_scale_arguments(scales), 0), out, KIND=0, BITS=8)


def _dequantize(launch: Launcher, arguments: tuple[Any, ...], out: Tensor, **constants: int) -> None:
    grid = ceil_div(out.numel(), _DECODED_TILE), 1, 1
    launch(codec.dequantize, grid, *arguments, out.numel(), out, **constants, TILE=_DECODED_TILE, **EXACT)


def gather_4bit(launch: Launcher, rows: Tensor, weight: Weight4, out: Tensor) -> None:
    arguments = rows, *weight_arguments(weight), *map(int, weight.shape)
    _gather(launch, codec.gather_4bit, arguments, out, KIND=KINDS[weight.quant_type])


def gather_int8(launch: Launcher, rows: Tensor | None, weight: Weight8, out: Tensor) -> None:
    """Without `rows`, it decodes all."""
    _gather(launch, codec.gather_int8, (rows, *weight, *weight.codes.shape), out)


def _gather(launch: Launcher, kernel: Any, arguments: tuple[Any, ...], out: Tensor, **constants: int) -> None:
    grid = math.prod(out.shape[:-1]), ceil_div(out.shape[-1], _ROW_TILE), 1
    launch(kernel, grid, *arguments, out, **constants, TILE=_ROW_TILE, **EXACT, **_CHECKED)


def search_tables(
    launch: Launcher, book: Tensor | None, books: Tensor | None = None, stride: int = 0, shape: tuple[int, int] = (1, 1)
) -> Tensor:
    """For `book`, or for an array of `shape` of those whose addresses `books` holds, as `make_search` describes."""
    out = torch.empty(*shape, blocks.SEARCH_WORDS.value, dtype=torch.int32, device=launch.device)
    launch(blocks.make_search, (256 // _SEARCH_PART, *shape), book, books, stride, out, PART=_SEARCH_PART, **EXACT)
    return out
