"""A bound launch of a 4-bit product, whichever kernel it is for, and how a layer's addresses are added to it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats.sizes import ceil_div
from ....formats.weight4 import Epilogue, Weight4
from ....plugins.cuda.table.matmul4 import SUM_OUTPUTS, SUM_THREADS, WEIGHT
from ...backend import Product
from ..codec import pack_bias, pack_scales
from ..runtime.gpu import TYPE_NAMES, Gpu
from ..runtime.launcher import address, allocator
from ..runtime.tensor_map import Placed, TensorMap

# Tensor cores see the codebook times this factor. FP4 is then exact in 16 bits, and NF4's worst entry
# is off by 0.16% in bfloat16 instead of 0.31%.
GAINS = {"nf4": 0.5944, "fp4": 0.75}


class Launch(NamedTuple):
    """A product of one input shape. Hopper's kernels take tensor maps where the others take addresses."""

    new_result: Callable[[Tensor], Tensor]
    multiply: Callable[..., None] | None = None  # of x, packed, weight, starts, and the result or the partial sums
    x_map: TensorMap | None = None
    packed_map: TensorMap | None = None
    add: Callable[..., None] | None = None  # of the partial sums, weight and the result
    new_sums: Callable[[Tensor], Tensor] | None = None
    partial_sums: int = 0
    new_handovers: Callable[[Tensor], Tensor] | None = None  # room that `multiply` takes after the result


def pack_weight(weight: Weight4, bias: Tensor | None) -> bytes:
    return WEIGHT.pack(
        scales=pack_scales(weight.scales), bias=pack_bias(bias), custom_codebook=address(weight.codebook)
    )


def product_of(
    launches: Callable[[torch.Size, bool], Launch], weight: Weight4, epilogue: Epilogue | None, otherwise: Product
) -> Callable[..., Tensor]:
    """A `Product`, from the launch for each shape and alignment of input. `otherwise` serves where that is none."""
    fields, packed_at = pack_weight(weight, epilogue and epilogue.bias), weight.packed.data_ptr()
    packed_maps = Placed(packed_at)

    def product(
        x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None, out: Tensor | None = None
    ) -> Tensor:
        x_at = x.data_ptr()
        new_result, multiply, x_map, packed_map, add, new_sums, _, new_handovers = launches(x.shape, not x_at % 16)
        if multiply is None:
            return otherwise(x, weight, starts, epilogue)
        if out is None:
            out = new_result(x)
        sums = new_sums(x) if new_sums else out
        starts_at = 0 if starts is None else starts.data_ptr()
        if not (x_map and packed_map):
            multiply(x_at, packed_at, fields, starts_at, sums.data_ptr())
        elif new_handovers:
            handovers = new_handovers(x)
            multiply(x_map.at(x_at), packed_maps[packed_map], fields, starts_at, out.data_ptr(), handovers.data_ptr())
        else:
            multiply(x_map.at(x_at), packed_maps[packed_map], fields, starts_at, sums.data_ptr())
        if add:
            add(sums.data_ptr(), fields, out.data_ptr())
        return out

    return product


def bind_sum(
    gpu: Gpu, dtype: torch.dtype, splits: int, m: int, n: int
) -> tuple[Callable[..., None], Callable[[Tensor], Tensor], int]:
    """The last fields of a `Launch` whose result [m, n] is the sum of `splits` parts."""
    add = gpu.kernel(f"sum_partials_{TYPE_NAMES[dtype]}").bind(
        (ceil_div(m * n, SUM_OUTPUTS * SUM_THREADS), 1, 1),
        SUM_THREADS,
        0,
        gpu.has_dependent_launch,
        partials=...,
        weight=...,
        out=...,
        splits=splits,
        count=m * n,
        n=n,
    )
    return add, allocator(gpu.index, torch.float32, splits * m * n), splits * m * n
