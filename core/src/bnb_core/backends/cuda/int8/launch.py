"""Launches the kernels of LLM.int8. No size may be zero. Pointers are integers, 0 for none.

Launches are planned and bound for a shape, and shared by all its layers. A layer's product adds only addresses.
"""

import logging
import math
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor, int32

from ....formats.sizes import ceil_div
from ....formats.weight8 import OutlierList as OutlierList
from ....formats.weight8 import Weight8
from ....plugins.cuda.table.int8 import TILE, WEIGHT
from ...backend import Int8Product
from ..codec import pack_bias
from ..runtime.gpu import LENGTHS_KEPT, SHAPES_KEPT, TYPE_NAMES, Gpu
from ..runtime.launcher import address, allocator
from ..runtime.tensor_map import Placed, TensorMap
from . import gemm
from .plan import plan_dequantize, plan_product, plan_quantize, prefers_gemm

# Up to this many codes share one allocation with the outlier list, which outlives the call.
_SHARED_ELEMENTS = 2**16
_log = logging.getLogger("bnb_core")
_pack_weight = WEIGHT.packer("codes", "scales", "bias")

# Of the input, and of where its codes, their scales and its outliers go.
_Quantize = Callable[[Tensor, int, int, int], None]
# Of where the codes, their scales, the input and its outliers are, of the weight's struct and maps, and of the result.
_Multiply = Callable[[int, int, int, int, bytes, Placed, Tensor], None]
# Of the input, and of the weight's struct and maps.
Linear = Callable[[Tensor, bytes, Placed], tuple[Tensor, OutlierList | None]]


def _quantizer(gpu: Gpu, dtype: torch.dtype, m: int, k: int, threshold: float) -> _Quantize:
    flag, plan = plan_quantize(gpu, dtype, m, k)
    quantize = plan.bind(
        gpu.has_dependent_launch,
        x=...,
        flags=...,
        codes=...,
        scales=...,
        outliers=...,
        m=m,
        k=k,
        threshold=threshold or math.nan,
    )
    if not (flag and threshold):
        return lambda x, codes, scales, outliers: quantize(x.data_ptr(), 0, codes, scales, outliers)
    mark = flag.bind(x=..., flags=..., m=m, k=k, threshold=threshold)

    def mark_and_quantize(x: Tensor, codes: int, scales: int, outliers: int) -> None:
        flags = x.new_zeros(ceil_div(k, 32), dtype=int32)
        mark(x.data_ptr(), flags.data_ptr())
        quantize(x.data_ptr(), flags.data_ptr(), codes, scales, outliers)

    return mark_and_quantize


def _tiles(gpu: Gpu, rows: int, row_bytes: int) -> TensorMap:
    return TensorMap(gpu.device, rows, row_bytes, TILE, TILE, 1)


class Int8Launcher:
    """The LLM.int8 operations of one backend."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._weight_map = lru_cache(SHAPES_KEPT)(partial(_tiles, gpu))
        self._linears = lru_cache(SHAPES_KEPT)(lambda *form: lru_cache(LENGTHS_KEPT)(partial(self._bind_linear, *form)))
        # For the functions that take one step of the product.
        self._quantizer = lru_cache(LENGTHS_KEPT)(partial(_quantizer, gpu))
        self._multiplier = lru_cache(LENGTHS_KEPT)(self._bind_multiply)

    def prepare(
        self, dtype: torch.dtype, weight: Weight8, bias: Tensor | None, threshold: float, inherited: Int8Product
    ) -> Int8Product:
        """`inherited` serves an input without rows."""
        codes_at = weight.codes.data_ptr()
        linears = self._linears(dtype, *weight.codes.shape, codes_at % 16, threshold)
        fields, maps = _pack_weight(codes_at, weight.scales.data_ptr(), pack_bias(bias)), Placed(codes_at)

        def product(x: Tensor, weight: Weight8, bias: Tensor | None) -> tuple[Tensor, Tensor | OutlierList | None]:
            linear: Linear | None = linears(x.shape)
            if linear:
                return linear(x, fields, maps)
            return self._by_gemm(x, weight, bias, threshold) if x.numel() else inherited(x, weight, bias)

        return product

    def _by_gemm(
        self, x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float
    ) -> tuple[Tensor, OutlierList | None]:
        rows = x.view(-1, x.shape[-1])
        codes, scales, outliers = self.quantize_rows(rows, threshold)
        out = x.new_empty(*x.shape[:-1], len(weight.codes))
        quantized, results = Weight8(codes, scales), out.view(len(rows), -1)
        gemm.multiply(self.dequantize_rows, rows, quantized, outliers, weight, bias, results)
        return out, outliers

    def describe(self, x: Tensor, weight: Weight8) -> tuple[str, str]:
        """The kernel that reads the weight, and its launch."""
        m, (n, k) = math.prod(x.shape[:-1]), weight.codes.shape
        if prefers_gemm(self.gpu, x.dtype, m):
            return f"int8_dequantize_{TYPE_NAMES[gemm.operand_type(x.dtype)]}", "dequantize, then torch's GEMM"
        launch = plan_product(self.gpu, x.dtype, m, n, k, weight.codes.data_ptr() % 16).launch
        return launch.kernel.name, str(launch)

    def quantize_rows(self, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, OutlierList | None]:
        m, k = x.shape
        codes, scales = x.new_empty(m, k, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
        words = x.new_empty(1 + k, dtype=int32) if threshold else None
        self._quantizer(x.dtype, m, k, threshold)(x, codes.data_ptr(), scales.data_ptr(), address(words))
        return codes, scales, None if words is None else OutlierList(words)

    def dequantize_rows(self, weight: Weight8, dtype: torch.dtype) -> Tensor:
        (codes, scales), (m, k) = weight, weight.codes.shape
        out = codes.new_empty(m, k, dtype=dtype)
        kernel, geometry = plan_dequantize(self.gpu, dtype, m, k)
        kernel(*geometry, codes=codes.data_ptr(), scales=scales.data_ptr(), out=out.data_ptr(), k=k)
        return out

    def integer_product(self, codes: Tensor, weight: Tensor, out: Tensor) -> None:
        self._multiply(codes, None, None, None, weight, None, None, out)

    def scaled_product(
        self,
        rows: Weight8,
        weight: Weight8,
        bias: Tensor | None,
        dtype: torch.dtype,
        x: Tensor | None,
        columns: Tensor | None,
    ) -> Tensor:
        out = rows.codes.new_empty(len(rows.codes), len(weight.codes), dtype=dtype)
        outliers = None if columns is None else torch.nn.functional.pad(columns.int(), (1, 0), value=len(columns))
        self._multiply(*rows, x, outliers, *weight, bias, out)
        return out

    def _multiply(
        self, codes: Tensor, scales: Tensor | None, x: Tensor | None, outliers: Tensor | None,
        weight: Tensor, weight_scales: Tensor | None, bias: Tensor | None, out: Tensor,
    ) -> None:  # fmt: skip
        m, codes_at, weight_at = len(codes), codes.data_ptr(), weight.data_ptr()
        multiply = self._multiplier(out.dtype, m, *weight.shape, (codes_at | weight_at) % 16, m, False)
        fields = _pack_weight(weight_at, address(weight_scales), pack_bias(bias))
        multiply(codes_at, address(scales), address(x), address(outliers), fields, Placed(weight_at), out)

    def _bind_multiply(
        self, dtype: torch.dtype, m: int, n: int, k: int, misalignment: int, readable_rows: int, after_quantize: bool
    ) -> _Multiply:
        """The memory of the codes has room for `readable_rows`."""
        gpu = self.gpu
        plan = plan_product(gpu, dtype, m, n, k, misalignment)
        _log.debug(
            "New plan for %d rows by an int8 weight of %d by %d: %s, %s", m, n, k, plan.launch.kernel.name, plan.launch
        )
        dependent, capacity = after_quantize and plan.may_overlap and gpu.has_dependent_launch, plan.capacity
        bind = partial(
            plan.launch.bind,
            dependent,
            codes=...,
            row_scales=...,
            x=...,
            outliers=...,
            weight=...,
            out=...,
            m=m,
            n=n,
            k=k,
        )
        if not plan.uses_maps:
            plain = bind()
            return lambda codes, scales, x, outliers, fields, _, out: plain(
                codes, scales, x, outliers, fields, out.data_ptr()
            )

        launch = bind(codes_map=..., weight_map=..., gathered_map=..., capacity=capacity)
        gather = plan.gather and plan.gather.bind(
            dependent, x=..., weight=..., outliers=..., gathered=..., m=m, n=n, k=k, capacity=capacity
        )
        codes_map, gathered_map = _tiles(gpu, readable_rows, k), _tiles(gpu, m + n, 4 * capacity)
        weight_map = self._weight_map(n, k)

        def by_maps(codes: int, scales: int, x: int, outliers: int, fields: bytes, maps: Placed, out: Tensor) -> None:
            of_codes = of_gathered = codes_map.at(codes)
            if gather and outliers:
                gathered = out.new_empty(m + n, capacity, dtype=int32)
                gather(x, maps.address, outliers, gathered.data_ptr())
                of_gathered = gathered_map.at(gathered.data_ptr())
            launch(codes, scales, x, outliers, fields, out.data_ptr(), of_codes, maps[weight_map], of_gathered)

        return by_maps

    def _bind_linear(
        self, dtype: torch.dtype, n: int, k: int, misalignment: int, threshold: float, x_shape: torch.Size
    ) -> Linear | None:
        """None if no product kernel serves."""
        m, new = math.prod(x_shape[:-1]), partial(allocator, self.gpu.index)
        if not m or prefers_gemm(self.gpu, dtype, m):
            return None
        # TMA is slow to make up the missing rows of a tile.
        readable = m if m <= 32 else ceil_div(m, TILE) * TILE
        # Sizes in words. The codes start at a multiple of 128 bytes.
        for_list, for_scales, for_codes = (k + 32) & -32, (m + 31) & -32, (readable * k + 3) // 4
        quantize = self._quantizer(dtype, m, k, threshold)
        multiply = self._bind_multiply(dtype, m, n, k, misalignment, readable, True)
        is_shared, for_scratch = readable * k <= _SHARED_ELEMENTS, for_scales + for_codes
        new_words, new_scratch = new(int32, for_list + is_shared * for_scratch), new(int32, for_scratch)
        new_result = new(dtype, *x_shape[:-1], n)

        def linear(x: Tensor, fields: bytes, maps: Placed) -> tuple[Tensor, OutlierList | None]:
            words = new_words(x)
            scratch = words if is_shared else new_scratch(x)
            scales = scratch.data_ptr() + 4 * for_list * is_shared
            codes, outliers, out = scales + 4 * for_scales, words.data_ptr() if threshold else 0, new_result(x)
            quantize(x, codes, scales, outliers)
            multiply(codes, scales, x.data_ptr(), outliers, fields, maps, out)
            return out, OutlierList(words) if threshold else None

        return linear
