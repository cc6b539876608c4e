"""Blockwise 8-bit quantization."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...formats.scales import NAN_CODE, Nested, Scales
from ...formats.sizes import ceil_div
from .blocks import normalize, rescale, strips


def _ordered(values: Tensor) -> Tensor:
    """Integers that order as these float32 values do."""
    bits = values.view(torch.int32)
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


def nearest(values: Tensor, book: Tensor) -> Tensor:
    """The uint8 index of the entry of `book` nearest to each value. A tie goes to the even rank."""
    entries, positions = (book.view(-1) + 0.0).sort(stable=True)
    upper_is_odd = torch.arange(1, len(entries), dtype=torch.int32, device=book.device) & 1
    boundaries = _ordered((entries[:-1] + entries[1:]) * 0.5) + upper_is_odd
    ranks = torch.bucketize(_ordered(values), boundaries, right=True, out_int32=True)
    return positions.to(torch.uint8).index_select(0, ranks.view(-1)).view(values.shape)


@torch.no_grad()
def quantize_8bit(x: Tensor, book: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    """The codes of `x`, in its shape, and each block's absmax."""
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    absmax = x.new_empty(ceil_div(x.numel(), blocksize), dtype=torch.float32)
    for start, stop in strips(x, x.numel()):
        values, largest = normalize(x.view(-1)[start:stop].float(), blocksize)
        codes.view(-1)[start:stop] = nearest(values[: stop - start], book)
        absmax[start // blocksize : ceil_div(stop, blocksize)] = largest
    return codes, absmax


def quantize_scales(
    scales: Tensor, book: Tensor, group: int, quantize: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
) -> Nested:
    """Centre the scales and `quantize` them. It never branches on their values, so it can be traced."""
    mean = scales.mean() if scales.numel() else scales.new_zeros(())
    finite, spoilt = scales.isfinite(), ~mean.isfinite()
    offset = torch.where(spoilt, (scales.where(finite, 0.0) / scales.numel()).sum(), mean)
    codes, absmax = quantize((scales - offset).where(finite, 0.0), book, group)
    codes = (codes + (spoilt & (codes == NAN_CODE))).masked_fill(~finite, NAN_CODE)
    entries = torch.arange(book.numel(), device=book.device)
    return Nested(codes, absmax, book.masked_fill(spoilt & (entries == NAN_CODE), torch.nan), offset)


@torch.no_grad()
def dequantize_8bit(codes: Tensor, scales: Scales, book: Tensor, out: Tensor) -> None:
    blocksize, absmax = scales.blocksize, scales.plain()
    for start, stop in strips(out, out.numel()):
        values = book.view(-1).index_select(0, codes.view(-1)[start:stop].int())
        out.view(-1)[start:stop] = rescale(values, absmax[start // blocksize : ceil_div(stop, blocksize)], blocksize)
