"""The search for each block's scale, as plain numbers that the kernels and the reference share.

With v for a value as plain quantizing normalizes it, and all products rounded to float32:

1. Its bin is round(v * HALF_BINS) + HALF_BINS. The product is rounded, and then ties go to the even integer.
2. A block takes the first candidate c with the least sum of `errors[bin, c]`. These are integers, so they may be
   added in any order. A block takes candidate 0 unless its absmax is below `LARGEST`.
3. Its scale is absmax * ratios[c], and each code is the nearest to v * inverses[c].
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .four_bit_types import FOUR_BIT_TYPES

CANDIDATES = 16
HALF_BINS = 127
# From here on, a larger scale could decode to more than float16 holds.
LARGEST = 2.0**15
# This keeps each error below 1024, so that any 64 add up in 16 bits, and a whole block exactly in float32.
_ERROR_UNIT = 2.0**-14

# Scale over absmax. The first is plain quantizing. They suit blocks of 64, of trained weights and of normal noise
# alike, and four times as many would take off only another 1% of the error. NF4 has more positive values than
# negative ones, so its mirror image is a second codebook. FP4 is symmetric.
_NF4 = 1.0, 0.97, 0.94, 0.91, 0.88, 1.04, 1.08, 1.35
_RATIOS = {
    "nf4": (*_NF4, *(-ratio for ratio in _NF4)),
    "fp4": (1.0, 0.98, 0.96, 0.94, 0.92, 0.9, 0.89, 0.87, 0.85, 0.83, 0.8, 1.01, 1.03, 1.06, 1.09, 1.38),
}


class Candidates(NamedTuple):
    """`errors[bin, c]` is the squared error of the bin's centre under the scale `ratios[c]`."""

    ratios: NDArray[np.float32]
    inverses: NDArray[np.float32]
    errors: NDArray[np.uint16]


@functools.cache
def candidates(quant_type: str) -> Candidates:
    ratios = np.array(_RATIOS[quant_type], np.float32)
    levels = np.outer(ratios.astype(np.float64), FOUR_BIT_TYPES[quant_type].values)
    centres = np.arange(-HALF_BINS, HALF_BINS + 1) / HALF_BINS
    errors = np.square(centres[:, None, None] - levels).min(axis=2)
    return Candidates(ratios, np.reciprocal(ratios), np.rint(errors / _ERROR_UNIT).astype(np.uint16))
