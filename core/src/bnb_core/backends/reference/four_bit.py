"""4-bit quantization, and the product with a 4-bit weight."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ...formats.codebooks import shared_book
from ...formats.four_bit_types import FOUR_BIT_TYPES
from ...formats.sizes import ceil_div
from ...formats.weight4 import Epilogue, Weight4
from .blocks import normalize, part, rescale, strip_length, strips
from .scale_search import search_scales

# Up to this many input rows, a CPU spends longer rounding the weight to bfloat16 than it gains in the product.
_FEW_ROWS = 8


@torch.no_grad()
def quantize_4bit(x: Tensor, blocksize: int, quant_type: str, search: bool = False) -> tuple[Tensor, Tensor]:
    """The packed codes as a uint8 vector, and each block's scale, which is its absmax unless `search`."""
    kind = FOUR_BIT_TYPES[quant_type]
    thresholds = torch.tensor(kind.thresholds, dtype=torch.float32, device=x.device)
    code_of_rank = torch.tensor(kind.codes, dtype=torch.uint8, device=x.device)
    packed = x.new_empty((x.numel() + 1) // 2, dtype=torch.uint8)
    absmax = x.new_empty(ceil_div(x.numel(), blocksize), dtype=torch.float32)
    for start, stop in strips(x, x.numel()):
        values, largest = normalize(x.view(-1)[start:stop].float(), blocksize)
        if search:
            values, largest = search_scales(values, largest, quant_type)
        ranks = torch.bucketize(values.abs() if kind.sign_magnitude else values, thresholds, out_int32=True)
        codes = code_of_rank.index_select(0, ranks)
        if kind.sign_magnitude:
            codes.add_(values.signbit(), alpha=8)
        packed[start // 2 : (stop + 1) // 2] = codes[1::2].add(codes[::2], alpha=16)[: (stop - start + 1) // 2]
        absmax[start // blocksize : ceil_div(stop, blocksize)] = largest
    return packed, absmax


class _Decoder:
    """Decodes any range of a weight to float32. Each result is valid until the next."""

    # `gather` shares its rows among threads, whereas `index_select` uses only one.
    _ROW = 1024

    def __init__(self, weight: Weight4) -> None:
        self._bytes = weight.packed.view(-1).view(torch.uint8)
        self._blocksize, self._scales = weight.scales.blocksize, weight.scales.plain()
        self._pairs = _pairs(weight)
        # The strips of one call share their memory, since fresh memory costs a tenth more time in page faults.
        self._work = self._pairs.new_empty(0, self._ROW)

    def __call__(self, start: int, stop: int) -> Tensor:
        blocksize = self._blocksize
        first, end = start // blocksize, ceil_div(stop, blocksize)
        indices = part(self._bytes, first * blocksize // 2, end * blocksize // 2)
        pairs = self._look_up(indices) if indices.is_cpu else self._pairs[indices.int()]
        values = rescale(pairs.view(torch.float32), part(self._scales, first, end), blocksize)
        return part(values, start - first * blocksize, stop - first * blocksize)

    def _look_up(self, indices: Tensor) -> Tensor:
        count = indices.numel()
        rows = ceil_div(count, self._ROW)
        if rows > len(self._work):
            self._work = self._pairs.new_empty(rows, self._ROW)
        wide = self._work[:rows]
        part(wide.view(-1), 0, count).copy_(indices)
        if count % self._ROW:
            wide[-1, count % self._ROW :] = 0
        # Each index is overwritten by its entry, which torch allows.
        return part(torch.gather(self._pairs.expand(rows, -1), 1, wide, out=wide).view(-1), 0, count)


# For each byte, its two float32 values in one int64, so that one look-up decodes both.
_PAIRS = {
    name: np.array(list(itertools.product(kind.values, repeat=2)), np.float32).view(np.int64).reshape(-1)
    for name, kind in FOUR_BIT_TYPES.items()
}


def _pairs(weight: Weight4) -> Tensor:
    if weight.codebook is not None:
        values = weight.codebook.view(-1)
    elif weight.packed.is_cpu:
        return torch.from_numpy(_PAIRS[weight.quant_type])
    else:  # a graph could not capture a copy from the host
        values = shared_book(weight.quant_type, weight.packed.device)
        values = torch.cat([values[:8], -values[:8]]) if FOUR_BIT_TYPES[weight.quant_type].sign_magnitude else values
    return torch.cartesian_prod(values, values).view(torch.int64).view(-1)


@torch.no_grad()
def decode(weight: Weight4, out: Tensor) -> None:
    if out.numel():
        decoder = _Decoder(weight)
        for start, stop in strips(out, out.numel()):
            out.view(-1)[start:stop] = decoder(start, stop)


@torch.no_grad()
def product(x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None) -> Tensor:
    """x·Wᵀ, decoding a strip of W's rows at a time."""
    (n, k), bias = weight.shape, epilogue and epilogue.bias.view(-1).to(x.dtype)
    shape = (*x.shape[:-1], n)
    if not (x.numel() and n):
        return x.new_zeros(shape) if bias is None else bias.expand(shape).clone()
    m = x.numel() // k
    # Most CPUs have no fast float16 product.
    dtype = torch.float32 if x.is_cpu and (m <= _FEW_ROWS or x.dtype is torch.float16) else x.dtype
    rows, decoder = x.view(m, k).to(dtype), _Decoder(weight)
    out = rows.new_empty(shape)
    y, step = out.view(m, n), max(strip_length(x) // k, 1)
    for first in range(0, n, step):
        end = min(first + step, n)
        strip = decoder(first * k, end * k).view(-1, k).to(dtype)
        columns = y if step >= n else y[:, first:end]
        # Autocast leaves a product alone if it has `out`.
        if bias is None:
            torch.mm(rows, strip.t(), out=columns)
        else:
            torch.addmm(part(bias, first, end).to(dtype), rows, strip.t(), out=columns)
    return out.to(x.dtype)
