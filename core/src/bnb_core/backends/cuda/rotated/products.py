"""Binds the kernels that multiply rotated operands: Hopper's own, or else those of LLM.int8."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ....formats.rotation import LowRank
from ....formats.sizes import ceil_div
from ....formats.weight8 import Weight8
from ....plugins.cuda.table import rotated as table
from ....plugins.cuda.table.int8 import WEIGHT
from ...reference.rotated import with_terms
from ..codec import pack_bias
from ..int8.plan import plan_product
from ..runtime.gpu import LENGTHS_KEPT, TYPE_NAMES, Gpu
from ..runtime.launcher import allocator
from ..runtime.tensor_map import MatrixMap, TensorMap

# Of the rows, the weight, the bias, the low-rank term, and the tensor to add the result to.
Multiply = Callable[[Weight8, Weight8, Tensor | None, LowRank | None, Tensor | None], Tensor]

_pack_weight = WEIGHT.packer("codes", "scales", "bias")
_map = lru_cache(LENGTHS_KEPT)(MatrixMap)
# A round of tiles takes as long as if they were this much wider.
_OVERHEAD = 64


def _width(gpu: Gpu, dtype: torch.dtype, m: int, n: int) -> int | None:
    """That of Hopper's tiles, or None if its kernel does not serve."""
    if dtype is torch.float32 or "rotated_wgmma" not in gpu.families or gpu.multiprocessors < 2:
        return None
    down, clusters = ceil_div(m, 2 * table.TILE), gpu.multiprocessors // 2
    return min(table.WIDTHS, key=lambda width: ceil_div(down * ceil_div(n, width), clusters) * (width + _OVERHEAD))


def kernel_for(gpu: Gpu, dtype: torch.dtype, m: int, n: int, k: int) -> str:
    if width := _width(gpu, dtype, m, n):
        return f"rotated_wgmma_{TYPE_NAMES[dtype]}_{width}"
    return plan_product(gpu, dtype, m, n, k, 0).launch.kernel.name


def bind_multiply(gpu: Gpu, dtype: torch.dtype, m: int, n: int, k: int) -> Multiply:
    width = _width(gpu, dtype, m, n)
    return _bind_hopper(gpu, dtype, m, n, k, width) if width else _bind_llm_int8(gpu, dtype, m, n, k)


def _bind_llm_int8(gpu: Gpu, dtype: torch.dtype, m: int, n: int, k: int) -> Multiply:
    plan, new_result = plan_product(gpu, dtype, m, n, k, 0), allocator(gpu.index, dtype, m, n)
    maps = [TensorMap(gpu.device, rows, k, table.TILE, table.TILE, 1) for rows in (m, n, m) if plan.uses_maps]
    more: dict[str, Any] = {"codes_map": ..., "weight_map": ..., "gathered_map": ..., "capacity": 0} if maps else {}
    # The kernel for few outputs would read the weight before the previous kernel has written it.
    launch = plan.launch.bind(
        plan.uses_maps, codes=..., row_scales=..., weight=..., out=..., x=0, outliers=0, m=m, n=n, k=k, **more
    )

    def multiply(
        rows: Weight8, weight: Weight8, bias: Tensor | None, extra: LowRank | None, total: Tensor | None
    ) -> Tensor:
        out, codes, of_weight = new_result(rows.codes), rows.codes.data_ptr(), weight.codes.data_ptr()
        fields = _pack_weight(of_weight, weight.scales.data_ptr(), pack_bias(bias))
        launch(
            codes, rows.scales.data_ptr(), fields, out.data_ptr(), *map(TensorMap.at, maps, (codes, of_weight, codes))
        )
        return with_terms(out, extra, total)

    return multiply


def _bind_hopper(gpu: Gpu, dtype: torch.dtype, m: int, n: int, k: int, width: int) -> Multiply:
    ctas = 2 * min(ceil_div(m, 2 * table.TILE) * ceil_div(n, width), gpu.multiprocessors // 2)
    launch = gpu.kernel(f"rotated_wgmma_{TYPE_NAMES[dtype]}_{width}").bind(
        (ctas, 1, 1), table.WGMMA_THREADS, table.WGMMA_BYTES, True, True,
        codes=..., weight=..., left=..., right=..., out=..., row_scales=..., weight_scales=..., bias=...,
        rank=..., adds=..., m=m, n=n, k=k,
    )  # fmt: skip
    codes_map = _map(gpu.device, torch.int8, m, k, k, table.TILE)
    weight_map = _map(gpu.device, torch.int8, n, k, k, width // 2)
    out_map, new_result = _map(gpu.device, dtype, m, n, n, table.WARP_TOKENS), allocator(gpu.index, dtype, m, n)

    def map_of(factor: Tensor, box_rows: int) -> bytes:
        return _map(gpu.device, dtype, *factor.shape, factor.stride(0), box_rows).at(factor.data_ptr())

    def multiply(
        rows: Weight8, weight: Weight8, bias: Tensor | None, extra: LowRank | None, total: Tensor | None
    ) -> Tensor:
        out = new_result(rows.codes) if total is None else total
        of_left = of_right = of_codes = codes_map.at(rows.codes.data_ptr())
        rank = 0 if extra is None else extra.left.shape[1]
        if extra is not None and rank:
            left, right = map(_aligned, extra)
            of_left, of_right = map_of(left, table.TILE), map_of(right, width // 2)
        launch(
            of_codes, weight_map.at(weight.codes.data_ptr()), of_left, of_right, out_map.at(out.data_ptr()),
            rows.scales.data_ptr(), weight.scales.data_ptr(), pack_bias(bias), rank, total is not None,
        )  # fmt: skip
        return out

    return multiply


def _aligned(factor: Tensor) -> Tensor:
    """The same matrix with rows that a tensor map can describe."""
    (rows, rank), (pitch, step) = factor.shape, factor.stride()
    if step == 1 and pitch >= rank and not (factor.data_ptr() | 2 * pitch) % 16:
        return factor
    return factor.new_empty_strided((rows, rank), (8 * ceil_div(rank, 8), 1)).copy_(factor)
