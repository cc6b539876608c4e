"""Decodes chosen rows of a table of `n` rows. `out` is not empty."""

import math

import torch
from torch import Tensor

from ...formats.scales import Scales
from .four_bit import dequantize_4bit
from .int8 import dequantize_rows


def _chosen_scales(scales: Scales, elements: Tensor, run: int) -> Scales:
    """The scale of each of these `elements` of the table, to be used for a `run` of outputs."""
    blocks = elements // scales.blocksize
    if scales.codes is None:
        return Scales(run, scales.absmax.take(blocks))
    absmax = scales.absmax.take(blocks // scales.group)
    return Scales(run, absmax, scales.codes.take(blocks), scales.book, scales.offset, group=1)


def gather_4bit(rows: Tensor, packed: Tensor, scales: Scales, quant_type: str, n: int, out: Tensor) -> None:
    rows, packed, k = rows.view(-1), packed.view(-1).view(torch.uint8), out.shape[-1]
    # Blocks cross the ends of rows, but a run of this length lies within one of each.
    run = math.gcd(k, scales.blocksize)
    starts = (rows.long().unsqueeze(1) * k + torch.arange(0, k, run, device=rows.device)).view(-1)
    if run > 1:
        dequantize_4bit(packed.view(n, -1).index_select(0, rows), _chosen_scales(scales, starts, run), quant_type, out)
        return
    # Every other row starts inside a byte, so decode each element's whole byte and keep its half.
    pairs = out.new_empty(len(starts), 2)
    dequantize_4bit(packed.index_select(0, starts // 2), _chosen_scales(scales, starts, 2), quant_type, pairs)
    torch.gather(pairs, 1, starts.unsqueeze(1) % 2, out=out.view(-1, 1))


def gather_int8(rows: Tensor, codes: Tensor, scales: Tensor, n: int, out: Tensor) -> None:
    rows = rows.view(-1)
    chosen = codes.view(n, -1).index_select(0, rows), scales.view(n).index_select(0, rows)
    out.copy_(dequantize_rows(*chosen, out.dtype).view(out.shape))
