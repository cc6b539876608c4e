"""The 4-bit types as constants of a kernel, so that no table has to live on the device. KIND is one of `KINDS`."""

from __future__ import annotations

import numpy as np
import triton
import triton.language as tl

from bnb_core.formats.four_bit_types import FOUR_BIT_TYPES

KINDS = {name: number for number, name in enumerate(FOUR_BIT_TYPES)}


def _column(field: str) -> tl.constexpr:
    """16 places for each type."""
    rows = ([*getattr(kind, field), *[0] * 16][:16] for kind in FOUR_BIT_TYPES.values())
    array = np.array(list(rows), np.int32 if field == "codes" else np.float32)
    # Values go as their bits, since Triton drops the sign of a constant zero.
    return tl.constexpr(tuple((array.view(np.int32) if field == "values" else array).ravel().tolist()))


_VALUES, _THRESHOLDS, _CODES = map(_column, ("values", "thresholds", "codes"))
_RANKS = tl.constexpr(tuple(len(kind.codes) for kind in FOUR_BIT_TYPES.values()))
_SIGN_MAGNITUDE = tl.constexpr(tuple(kind.sign_magnitude for kind in FOUR_BIT_TYPES.values()))


@triton.jit
def code_values(codebook, KIND: tl.constexpr):
    """The 16 values of `codebook`, or of the type if that is None."""
    code = tl.arange(0, 16)
    if codebook is None:
        bits = tl.zeros([16], tl.int32)
        for i in tl.static_range(16):
            bits = tl.where(code == i, _VALUES[16 * KIND + i], bits)
        values = bits.to(tl.float32, bitcast=True)
    else:
        values = tl.load(codebook + code)
    return values


@triton.jit
def encode(x, KIND: tl.constexpr):
    """The codes of values in [-1, 1]."""
    ranked = tl.abs(x) if _SIGN_MAGNITUDE[KIND] else x
    code = tl.full(x.shape, _CODES[16 * KIND], tl.int32)
    for i in tl.static_range(_RANKS[KIND] - 1):
        code = tl.where(ranked > _THRESHOLDS[16 * KIND + i], _CODES[16 * KIND + i + 1], code)
    if _SIGN_MAGNITUDE[KIND]:
        code |= x.to(tl.int32, bitcast=True) >> 28 & 8
    return code
