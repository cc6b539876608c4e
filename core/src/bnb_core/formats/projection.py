"""A 4-bit linear layer with what a decoding step adds to its result."""

from typing import NamedTuple

from torch import Tensor

from .weight4 import Weight4


class Projection(NamedTuple):
    """x·Wᵀ + bias + scaling·x·downᵀ·upᵀ + residual. `down` and `up` are LoRA's A and B, in any one float dtype."""

    weight: Weight4
    bias: Tensor | None = None
    residual: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scaling: float = 1.0
