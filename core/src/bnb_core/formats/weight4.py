"""A 4-bit weight as one value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .scales import Scales
from .sizes import ceil_div


class Form4(NamedTuple):
    """How a tensor is to be quantized. With `search`, scales are chosen as in `scale_search`, and may be negative."""

    quant_type: str
    blocksize: int
    search: bool = False


class Weight4(NamedTuple):
    """Packed codes with all that decodes them. It shares its tensors with the parameter and the state that it shows.

    `packed` has two codes in each byte, in any dtype and shape. Blocks run through the elements in row-major order.
    A `codebook` of 16 float32 values replaces those of `quant_type`.
    """

    packed: Tensor
    scales: Scales
    shape: Sequence[int]
    quant_type: str
    codebook: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.packed, *self.scales[1:5], self.codebook

    def slice(self, dim: int, start: int, stop: int) -> Weight4:
        """Indices `start` to `stop` of a dimension, which decode to the very same values. No block may be split.

        Rows are a view of this weight, and any other slice is a copy. Nested scales become plain ones, except for
        rows that start where a group of scales does. The codes come as a column of uint8.
        """
        dim = self._dimension(dim)
        size, inner, blocksize = self.shape[dim], math.prod(self.shape[dim + 1 :]), self.scales.blocksize
        if not 0 <= start <= stop <= size:
            raise ValueError(f"Cannot take {start}:{stop} of dimension {dim} of a weight of shape {tuple(self.shape)}")
        if (start, stop) == (0, size):
            return self._with(self._bytes(), self.scales, dim, size)
        self._check_cuts(dim, [start] if dim == 0 else [start, stop, size])
        first, end = start * inner, stop * inner
        if dim == 0:
            scales = self.scales.slice(first // blocksize, ceil_div(end, blocksize))
            return self._with(self._bytes()[first // 2 : ceil_div(end, 2)], scales, dim, stop - start)
        packed, absmax = self._by_rows(dim)
        scales = Scales(blocksize, absmax[:, first // blocksize : end // blocksize].contiguous().view(-1))
        return self._with(packed[:, first // 2 : end // 2].contiguous(), scales, dim, stop - start)

    @staticmethod
    def cat(weights: Sequence[Weight4], dim: int = 0) -> Weight4:
        """A copy of `weights` side by side, with plain scales. They must meet at the ends of blocks."""
        if not weights:
            raise ValueError("There are no weights to join; pass at least one")
        first = weights[0]
        dim = first._dimension(dim)

        def kind(weight: Weight4) -> tuple[object, ...]:
            others = tuple(None if axis == dim else size for axis, size in enumerate(weight.shape))
            return weight.quant_type, weight.scales.blocksize, others, weight.packed.device

        for number, weight in enumerate(weights):
            if kind(weight) != kind(first) or weight.codebook is not first.codebook:
                raise ValueError(
                    "Weights can be joined only if they have one codebook, and agree in quant_type, blocksize, "
                    f"their other sizes and device, but weight {number} has {kind(weight)} and weight 0 {kind(first)}"
                )
            if dim or number < len(weights) - 1:
                weight._check_cuts(dim, [weight.shape[dim]])
        packed, absmax = (
            torch.cat(each, 1) for each in zip(*(weight._by_rows(dim) for weight in weights), strict=True)
        )
        size = sum(weight.shape[dim] for weight in weights)
        return first._with(packed, Scales(first.scales.blocksize, absmax.view(-1)), dim, size)

    def _dimension(self, dim: int) -> int:
        if not -len(self.shape) <= dim < len(self.shape):
            raise ValueError(f"A weight of shape {tuple(self.shape)} has no dimension {dim}")
        return dim % len(self.shape)

    def _check_cuts(self, dim: int, cuts: Sequence[int]) -> None:
        blocksize = self.scales.blocksize
        step = blocksize // math.gcd(blocksize, math.prod(self.shape[dim + 1 :]))
        for cut in cuts:
            if cut % step:
                raise ValueError(
                    f"A cut at {cut} in dimension {dim} of a weight of shape {tuple(self.shape)} would split a block "
                    f"of {blocksize}. Cut at multiples of {step}, such as {cut // step * step} or "
                    f"{ceil_div(cut, step) * step}, or quantize with a smaller blocksize"
                )

    def _bytes(self) -> Tensor:
        return self.packed.detach().reshape(-1).view(torch.uint8)

    def _by_rows(self, dim: int) -> tuple[Tensor, Tensor]:
        """The bytes and the plain scales, with a row for each index of the dimensions before `dim`."""
        rows, count = math.prod(self.shape[:dim]), math.prod(self.shape[dim:])
        absmax = self.scales.plain().view(rows, ceil_div(count, self.scales.blocksize))
        return self._bytes().view(rows, ceil_div(count, 2)), absmax

    def _with(self, packed: Tensor, scales: Scales, dim: int, size: int) -> Weight4:
        shape = torch.Size((*self.shape[:dim], size, *self.shape[dim + 1 :]))
        return Weight4(packed.view(-1, 1), scales, shape, self.quant_type, self.codebook)


class Epilogue(NamedTuple):
    """What a product does to its sums before it rounds them."""

    bias: Tensor
