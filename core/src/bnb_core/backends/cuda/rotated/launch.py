"""Launches the steps of a 4-bit product on int8 tensor cores."""

from functools import lru_cache, partial

import torch
from torch import Tensor, float32, int8

from ....formats.rotation import LowRank
from ....formats.weight4 import Weight4
from ....formats.weight8 import Weight8
from ..codec import pack_scales
from ..runtime.gpu import LENGTHS_KEPT, SHAPES_KEPT, Gpu
from ..runtime.launcher import allocator
from . import operands
from .products import bind_multiply, kernel_for


class RotatedLauncher:
    """The methods are those of `Backend`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._input = lru_cache(LENGTHS_KEPT)(partial(operands.bind_input, gpu))
        self._weight = lru_cache(SHAPES_KEPT)(partial(operands.bind_weight, gpu))
        self._multiplier = lru_cache(LENGTHS_KEPT)(partial(bind_multiply, gpu))

    def takes(self, weight: Weight4) -> bool:
        return {"rotated", "int8_mma"} <= self.gpu.families and not weight.packed.data_ptr() % 16

    def rotate_input(self, x: Tensor) -> Weight8:
        (m, k), index = x.shape, self.gpu.index
        x = x.clone() if x.data_ptr() % 16 else x
        codes, scales = allocator(index, int8, m, operands.pitch_for(k))(x), allocator(index, float32, m)(x)
        self._input(x.dtype, m, k)(x.data_ptr(), codes.data_ptr(), scales.data_ptr())
        return Weight8(codes, scales)

    def rotate_4bit(self, weight: Weight4, transposed: bool) -> Weight8:
        (n, k), index, like = weight.shape, self.gpu.index, weight.scales.absmax
        rows, width = (k, n) if transposed else (n, k)
        codes, scales = (
            allocator(index, int8, rows, operands.pitch_for(width))(like),
            allocator(index, float32, rows)(like),
        )
        launch = self._weight(n, k, weight.quant_type, transposed)
        launch(weight.packed.data_ptr(), pack_scales(weight.scales), codes.data_ptr(), scales)
        return Weight8(codes, scales)

    def rotated_product(
        self, rows: Weight8, weight: Weight8, bias: Tensor | None, dtype: torch.dtype,
        extra: LowRank | None = None, total: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        return self._multiplier(dtype, rows.codes.shape[0], *weight.codes.shape)(rows, weight, bias, extra, total)

    def kernel_for(self, x: Tensor, weight: Weight4) -> str:
        (m, k), n = x.shape, weight.shape[0]
        return kernel_for(self.gpu, x.dtype, m, n, operands.pitch_for(k))
