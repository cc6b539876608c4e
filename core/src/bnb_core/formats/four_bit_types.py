"""The two 4-bit data types, as plain numbers that the kernels and the reference share."""

import itertools
from typing import NamedTuple

import numpy as np


class FourBitType(NamedTuple):
    """Code c decodes to `values[c]`. A value with r `thresholds` strictly below it encodes to `codes[r]`.

    With `sign_magnitude`, it is the magnitude that is ranked, and a negative value adds 8 to the code.
    """

    values: tuple[float, ...]
    thresholds: tuple[float, ...]
    codes: tuple[int, ...]
    sign_magnitude: bool


def _float32(*values: float) -> tuple[float, ...]:
    return tuple(np.array(values, dtype=np.float32).tolist())


_NF4 = _float32(
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
)  # fmt: skip
_FP4 = _float32(0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)

FOUR_BIT_TYPES = {
    "nf4": FourBitType(
        values=_NF4,
        thresholds=_float32(*((low + high) / 2 for low, high in itertools.pairwise(_NF4))),
        codes=tuple(range(16)),
        sign_magnitude=False,
    ),
    "fp4": FourBitType(
        values=_FP4 + tuple(-value for value in _FP4),
        # Truncated decimals, not exact midpoints: these are the ones that existing checkpoints were made with.
        thresholds=_float32(0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333),
        codes=(0, 1, 6, 7, 4, 5, 2, 3),
        sign_magnitude=True,
    ),
}
