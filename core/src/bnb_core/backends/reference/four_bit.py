"""4-bit quantization, and the product with a 4-bit weight."""

import functools
import threading

import torch
from torch import Tensor

from ...formats.codebooks import shared_book
from ...formats.four_bit_types import FOUR_BIT_TYPES
from ...formats.scales import Scales
from ...formats.sizes import ceil_div
from .blocks import block_scales, normalize, part, rescale, strip_length, strips

# Up to this many input rows, a CPU spends longer rounding the weight to bfloat16 than it gains in the product.
_FEW_ROWS = 8


@torch.no_grad()
def quantize_4bit(x: Tensor, blocksize: int, quant_type: str) -> tuple[Tensor, Tensor]:
    """The packed codes as a uint8 vector, and each block's absmax."""
    kind = FOUR_BIT_TYPES[quant_type]
    thresholds = torch.tensor(kind.thresholds, dtype=torch.float32, device=x.device)
    code_of_rank = torch.tensor(kind.codes, dtype=torch.uint8, device=x.device)
    packed = x.new_empty((x.numel() + 1) // 2, dtype=torch.uint8)
    absmax = x.new_empty(ceil_div(x.numel(), blocksize), dtype=torch.float32)
    for start, stop in strips(x, x.numel()):
        values, largest = normalize(x.view(-1)[start:stop].float(), blocksize)
        ranks = torch.bucketize(values.abs() if kind.sign_magnitude else values, thresholds, out_int32=True)
        codes = code_of_rank.index_select(0, ranks)
        if kind.sign_magnitude:
            codes.add_(values.signbit(), alpha=8)
        packed[start // 2 : (stop + 1) // 2] = codes[1::2].add(codes[::2], alpha=16)[: (stop - start + 1) // 2]
        absmax[start // blocksize : ceil_div(stop, blocksize)] = largest
    return packed, absmax


def _pairs(book: Tensor) -> Tensor:
    """For each byte, its two float32 values in one int64, so that one look-up decodes both."""
    return torch.cartesian_prod(book, book).view(torch.int64).view(-1)


def _type_pairs(quant_type: str, device: torch.device) -> Tensor:
    book = shared_book(quant_type, device)
    return _pairs(torch.cat([book[:8], -book[:8]]) if FOUR_BIT_TYPES[quant_type].sign_magnitude else book)


# Other devices may be capturing a graph, whose results must not be kept.
_kept_type_pairs = functools.cache(_type_pairs)


class _Workspace(threading.local):
    """CPU memory for one strip. Fresh memory would cost a tenth more time, in page faults."""

    # `gather` shares its rows among threads, whereas `index_select` uses only one.
    _ROW = 1024

    def __init__(self) -> None:
        self._indices = self._values = torch.empty(0, device="cpu")

    def look_up(self, table: Tensor, indices: Tensor) -> Tensor:
        """`table[indices]` for 256 int64 entries, valid until this thread's next call."""
        count = indices.numel()
        rows = ceil_div(count, self._ROW)
        if rows > self._indices.shape[0]:
            with torch.inference_mode(False):
                self._indices, self._values = table.new_zeros(rows, self._ROW), table.new_empty(rows, self._ROW)
        # The last row ends in zeros or in earlier indices, which are all valid.
        wide = self._indices[:rows]
        part(wide.view(-1), 0, count).copy_(indices)
        return part(torch.gather(table.expand(rows, -1), 1, wide, out=self._values[:rows]).view(-1), 0, count)


_workspace = _Workspace()


class _Decoder:
    """Decodes any range of a packed tensor to float32. Each result is valid until the next."""

    def __init__(self, packed: Tensor, scales: Scales, quant_type: str, book: Tensor | None = None) -> None:
        self._bytes = packed.view(-1).view(torch.uint8)
        self._blocksize = scales.blocksize
        self._scales = block_scales(scales)
        if book is not None:
            self._pairs = _pairs(book.view(-1))
        else:
            self._pairs = (_kept_type_pairs if packed.is_cpu else _type_pairs)(quant_type, packed.device)

    def __call__(self, start: int, stop: int) -> Tensor:
        blocksize = self._blocksize
        first, end = start // blocksize, ceil_div(stop, blocksize)
        indices = part(self._bytes, first * blocksize // 2, end * blocksize // 2)
        pairs = _workspace.look_up(self._pairs, indices) if indices.is_cpu else self._pairs[indices.int()]
        values = rescale(pairs.view(torch.float32), part(self._scales, first, end), blocksize)
        return part(values, start - first * blocksize, stop - first * blocksize)


@torch.no_grad()
def dequantize_4bit(packed: Tensor, scales: Scales, quant_type: str, out: Tensor) -> None:
    if out.numel():
        decode = _Decoder(packed, scales, quant_type)
        for start, stop in strips(out, out.numel()):
            out.view(-1)[start:stop] = decode(start, stop)


@torch.no_grad()
def linear_4bit(
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    n: int,
    k: int,
    quant_type: str,
    bias: Tensor | None,
    book: Tensor | None = None,
) -> Tensor:
    """x·Wᵀ + bias, decoding a strip of W's rows at a time. `book` replaces the values of `quant_type`."""
    shape = (*x.shape[:-1], n)
    if not (x.numel() and n):
        return x.new_zeros(shape) if bias is None else bias.view(-1).expand(shape).clone()
    m = x.numel() // k
    # Most CPUs have no fast float16 product.
    dtype = torch.float32 if x.is_cpu and (m <= _FEW_ROWS or x.dtype is torch.float16) else x.dtype
    rows = x.view(m, k).to(dtype)
    decode = _Decoder(packed, scales, quant_type, book)
    y = rows.new_empty(m, n)
    step = max(strip_length(x) // k, 1)
    for first in range(0, n, step):
        end = min(first + step, n)
        weight = decode(first * k, end * k).view(-1, k).to(dtype)
        columns = y if step >= n else y[:, first:end]
        # Autocast leaves a product alone if it has `out`.
        if bias is None:
            torch.mm(rows, weight.t(), out=columns)
        else:
            torch.addmm(part(bias.view(-1), first, end).to(dtype), rows, weight.t(), out=columns)
    return y.to(x.dtype).view(shape)
