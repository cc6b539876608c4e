"""Where torch's own products are faster than the kernels, and the 4-bit product by way of them."""

import math

import torch
from torch import Tensor

from ..._torch.private import int_mm
from ...formats.weight4 import Epilogue, Weight4
from . import structs
from .kernels import Kernels

# This many weights are decoded at a time. Their memory stays with the allocator, so that it needs no fresh pages.
_STRIP = 8 << 20


def most_tokens(features: frozenset[str], dtype: torch.dtype, transposed: bool) -> float:
    """Up to how many tokens the kernels are faster than decoding the weight for torch.

    The kernels do not use AMX. Its bounds are estimated from the time of decoding and its peak rate, not measured.
    """
    if dtype is not torch.bfloat16 or "amx" not in features:
        return math.inf
    return 96 if transposed else 192


def most_int8_tokens(level: str) -> float:
    """The same for int8 matrices. With VNNI, torch gains from repacking the weight at every call."""
    return 24 if int_mm and level == "avx512" else math.inf


def by_strips(kernels: Kernels, x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None) -> Tensor:
    """x·Wᵀ + bias. Nothing is empty."""
    (n, k), struct = map(int, weight.shape), structs.weight4(weight)
    rows, out = x.detach().view(-1, k), x.new_empty((*x.shape[:-1], n))
    dense = x.new_empty(min(n, max(_STRIP // k, 1)), k)
    for first in range(0, n, len(dense)):
        strip = dense[: n - first]
        kernels.run(
            "dequantize_4bit",
            weight=struct, first_row=first, rows=None, count=len(strip), width=k, out=strip, dtype=x.dtype,
        )  # fmt: skip
        # Autocast leaves a product alone if it has `out`.
        columns = out.view(-1, n)[:, first : first + len(strip)]
        if epilogue is None:
            torch.mm(rows, strip.T, out=columns)
        else:
            torch.addmm(epilogue.bias.detach().view(-1)[first : first + len(strip)], rows, strip.T, out=columns)
    return out
