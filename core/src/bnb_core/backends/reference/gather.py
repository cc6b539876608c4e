"""Decodes chosen rows of a table. `out` is not empty."""

import math

import torch
from torch import Tensor

from ...formats.scales import Scales
from ...formats.weight4 import Weight4
from ...formats.weight8 import Weight8
from .four_bit import decode
from .int8 import dequantize_rows


def _chosen_scales(scales: Scales, elements: Tensor, run: int) -> Scales:
    """The scale of each of these `elements` of the table, to be used for a `run` of outputs."""
    blocks = elements // scales.blocksize
    if scales.codes is None:
        return Scales(run, scales.absmax.take(blocks))
    absmax = scales.absmax.take(blocks // scales.group)
    return Scales(run, absmax, scales.codes.take(blocks), scales.book, scales.offset, group=1)


def rows_4bit(rows: Tensor, weight: Weight4, out: Tensor) -> None:
    rows, packed, (n, k) = rows.view(-1), weight.packed.view(-1).view(torch.uint8), weight.shape
    # Blocks cross the ends of rows, but a run of this length lies within one of each.
    run = math.gcd(k, weight.scales.blocksize)
    starts = (rows.long().unsqueeze(1) * k + torch.arange(0, k, run, device=rows.device)).view(-1)
    if run > 1:
        chosen = packed.view(n, -1).index_select(0, rows), _chosen_scales(weight.scales, starts, run)
        decode(Weight4(*chosen, out.shape, weight.quant_type), out)
        return
    # Every other row starts inside a byte, so decode each element's whole byte and keep its half.
    pairs = out.new_empty(len(starts), 2)
    chosen = packed.index_select(0, starts // 2), _chosen_scales(weight.scales, starts, 2)
    decode(Weight4(*chosen, pairs.shape, weight.quant_type), pairs)
    torch.gather(pairs, 1, starts.unsqueeze(1) % 2, out=out.view(-1, 1))


def rows_int8(rows: Tensor, weight: Weight8, out: Tensor) -> None:
    chosen = weight.codes.index_select(0, rows.view(-1)), weight.scales.view(-1).index_select(0, rows.view(-1))
    out.copy_(dequantize_rows(*chosen, out.dtype).view(out.shape))
