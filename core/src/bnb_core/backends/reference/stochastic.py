"""Stochastic rounding to bfloat16. The noise is a hash of seed, parameter, step and element, so it has no state."""

from typing import TypeVar

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
Words = TypeVar("Words", int, Tensor)


def _mix(x: Words) -> Words:
    """Wellons's lowbias32. The second factor is written as a negative number to keep products within int64."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * (0x846CA68B - (1 << 32)) & _WORD
    return x ^ x >> 16


def noise_key(seed: int, parameter: int, step: int) -> int:
    return _mix(_mix(_mix(seed) + parameter) + step)


def round_stochastically(values: Tensor, first: int, key: int) -> Tensor:
    """Round a float32 vector that starts at element `first` of its parameter."""
    index = torch.arange(first, first + len(values), device=values.device)
    noise = _mix(index >> 1 ^ key) >> 16 * (index & 1) & 0xFFFF
    rounded = (values.view(torch.int32) + noise.int() & -0x10000).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()
