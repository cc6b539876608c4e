"""Packs the formats into the library's structs. These hold addresses, and keep no tensor alive."""

import functools
import math

import numpy as np

from ...formats import scale_search
from ...formats.four_bit_types import FOUR_BIT_TYPES
from ...formats.scales import Scales
from ...formats.sizes import ceil_div
from ...formats.weight4 import Weight4
from ...plugins.cpu import table
from .kernels import address

_CODEBOOKS = {name: np.array(kind.values, np.float32) for name, kind in FOUR_BIT_TYPES.items()}


def scales(scales: Scales, count: int) -> bytes:
    """Those of `count` elements."""
    return table.SCALES.pack(
        absmax=address(scales.absmax),
        codes=address(scales.codes),
        codebook=address(scales.book),
        offset=address(scales.offset),
        blocks=ceil_div(count, int(scales.blocksize)),
        block_shift=int(math.log2(scales.blocksize)),
        group_shift=int(math.log2(scales.group)),
    )


def weight4(weight: Weight4) -> bytes:
    return table.WEIGHT4.pack(
        packed=address(weight.packed),
        codebook=address(weight.codebook) or _CODEBOOKS[weight.quant_type].ctypes.data,
        scales=scales(weight.scales, math.prod(weight.shape)),
    )


@functools.cache
def type4(quant_type: str) -> bytes:
    """No value reaches the ranks that a type does not have."""
    kind = FOUR_BIT_TYPES[quant_type]
    thresholds, codes = np.full(16, np.inf, np.float32), np.zeros(16, np.int32)
    thresholds[: len(kind.thresholds)], codes[: len(kind.codes)] = kind.thresholds, kind.codes
    return table.TYPE4.pack(thresholds=thresholds.tobytes(), codes=codes.tobytes(), sign_magnitude=kind.sign_magnitude)


def search(quant_type: str) -> bytes:
    tables = scale_search.candidates(quant_type)._asdict()  # its cache keeps them alive
    return table.SEARCH.pack(**{name: each.ctypes.data for name, each in tables.items()}, largest=scale_search.LARGEST)
