"""The operands of a 4-bit product on int8 tensor cores.

Each group of values along the product's sums is multiplied by one orthogonal matrix, in both operands. That leaves the
sums as they were, but spreads an outlier over its group. Each row is then rounded to a `Weight8`.
"""

from typing import NamedTuple

from torch import Tensor

from .weight4 import Weight4

GROUP = 64
# No scale is below 2 to this power, so that dividing by one is safe.
LEAST_SCALE_EXPONENT = -80
# A kernel holds a whole row of the input in registers.
LONGEST_SUM = 65536
DESCRIPTION = "rotate both operands and round them to int8"


class LowRank(NamedTuple):
    """The term left·rightᵀ, such as an adapter's. Both have the result's dtype, and any strides."""

    left: Tensor
    right: Tensor


def sign(source: int, result: int) -> int:
    """An entry of the matrix, times √GROUP: Hadamard's, with some rows negated so that a constant is spread too."""
    flips = (source & result).bit_count() + (source >> 2 & 3 == 3) + (source >> 4 == 3)
    return -1 if flips % 2 else 1


def fits(weight: Weight4) -> bool:
    """Whether it can be rotated along both of its dimensions."""
    if len(weight.shape) != 2 or weight.codebook is not None or weight.scales.blocksize % GROUP:
        return False
    n, k = weight.shape
    return not (n | k) % GROUP and 0 < n <= LONGEST_SUM and 0 < k <= LONGEST_SUM
