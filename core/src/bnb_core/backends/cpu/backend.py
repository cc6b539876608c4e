"""The backend of a CPU that has the plugin."""

import functools
import math
import warnings

import torch
from torch import Tensor

from ...formats.optimizer_step import Batch, Settings
from ...formats.scales import Scales
from ...formats.sizes import ceil_div
from ...formats.weight4 import Epilogue, Form4, Weight4
from ...formats.weight8 import Weight8
from ...plugins import Cause, PluginError, PluginWarning
from ...plugins.cpu.selection import NAME, Selection, select
from ...plugins.cpu.table import KERNELS
from ..backend import Backend, Int8Product, Product, Route
from . import gemm, structs
from .int8 import Int8, weight8
from .kernels import Kernels
from .matmul4 import Matmul4
from .optim import CpuStep

# Up to how many tokens each forced kernel takes those for few.
_FEW_TOKENS = {"few": 2**31 - 1, "tiles": 0, "gemm": 0}


def open_backend(device: torch.device, pinned: bool) -> Backend | None:
    """None unless the plugin serves the device. A broken plugin gets a warning, and any lack an error if `pinned`."""
    if device.type != "cpu":
        return None
    selection = select()
    if selection.level:
        return CpuBackend(selection, selection.level)
    if pinned:
        raise PluginError(f"BNB_CORE_BACKEND=cpu asks for the CPU's kernels, but {selection.problem}")
    if selection.cause is Cause.NOT_PINNED:
        raise PluginError(selection.problem)
    if selection.is_broken:
        warnings.warn(f"The much slower reference serves the CPU. {selection.problem}", PluginWarning, stacklevel=2)
    return None


class CpuBackend(Backend):
    """The plugin's kernels at one level. `with_kernel` returns another backend, for `using`."""

    name = "cpu"
    plugin = NAME
    families = frozenset(KERNELS) - {"plan_matmul4"}  # which computes nothing

    def __init__(
        self, selection: Selection, level: str, kernel: str | None = None, used: set[str] | None = None
    ) -> None:
        assert selection.library is not None
        self.level, self._selection, self._kernel = level, selection, kernel
        self._kernels = Kernels(selection.library, level, used)
        self._int8 = Int8(self._kernels)
        self._most_int8_tokens = gemm.most_int8_tokens(level)

    def with_kernel(self, kernel: str) -> "CpuBackend":
        """Runs 4-bit products of any length by the kernels for "few" tokens, by "tiles", or by torch's "gemm"."""
        if kernel not in _FEW_TOKENS:
            raise ValueError(f"There is no kernel {kernel!r}; choose one of {', '.join(_FEW_TOKENS)}")
        return CpuBackend(self._selection, self.level, kernel)

    def variants(self, used: set[str]) -> dict[str, Backend]:
        return {each or "": CpuBackend(self._selection, self.level, each, used) for each in (None, *_FEW_TOKENS)}

    def quantize_4bit(self, x: Tensor, form: Form4) -> Weight4:
        count, blocksize = x.numel(), int(form.blocksize)
        packed = x.new_empty(ceil_div(count, 2), dtype=torch.uint8)
        absmax = x.new_empty(ceil_div(count, blocksize), dtype=torch.float32)
        self._kernels.run(
            "quantize_4bit",
            type=structs.type4(form.quant_type),
            search=structs.search(form.quant_type) if form.search else None,
            x=x, dtype=x.dtype, count=count, blocksize=blocksize, packed=packed, absmax=absmax,
        )  # fmt: skip
        return Weight4(packed, Scales(form.blocksize, absmax), x.shape, form.quant_type)

    def dequantize_4bit(self, weight: Weight4, out: Tensor) -> None:
        self._decode_rows("dequantize_4bit", None, out.numel(), out, weight=structs.weight4(weight), first_row=0)

    def quantize_8bit(self, x: Tensor, codebook: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
        count, blocksize = x.numel(), int(blocksize)
        codes = x.new_empty(x.shape, dtype=torch.uint8)
        absmax = x.new_empty(ceil_div(count, blocksize), dtype=torch.float32)
        self._kernels.run(
            "quantize_8bit",
            codebook=codebook, x=x, dtype=x.dtype, count=count, blocksize=blocksize, codes=codes, absmax=absmax,
        )  # fmt: skip
        return codes, absmax

    def dequantize_8bit(self, codes: Tensor, scales: Scales, codebook: Tensor, out: Tensor) -> None:
        count = out.numel()
        self._kernels.run(
            "dequantize_8bit",
            codes=codes, scales=structs.scales(scales, count), codebook=codebook, count=count, out=out, dtype=out.dtype,
        )  # fmt: skip

    def gather_4bit(self, rows: Tensor, weight: Weight4, out: Tensor) -> None:
        self._decode_rows("dequantize_4bit", rows, weight.shape[1], out, weight=structs.weight4(weight), first_row=0)

    def gather_int8(self, rows: Tensor, weight: Weight8, out: Tensor) -> None:
        self._decode_rows("dequantize_int8", rows, weight.codes.shape[1], out, **weight._asdict())

    def dequantize_rows(self, weight: Weight8, dtype: torch.dtype) -> Tensor:
        out = weight.scales.new_empty(weight.codes.shape, dtype=dtype)
        self._decode_rows("dequantize_int8", None, out.shape[1], out, **weight._asdict())
        return out

    def _decode_rows(
        self, kernel: str, rows: Tensor | None, width: int, out: Tensor, **table: Tensor | bytes | int
    ) -> None:
        """`ops` has checked that the `rows` of a CPU lie in the table."""
        if out.numel():
            rows = None if rows is None else rows.long()
            self._kernels.run(
                kernel, **table, rows=rows, count=out.numel() // width, width=width, out=out, dtype=out.dtype
            )

    def prepare_matmul4(
        self,
        x: Tensor,
        weight: Weight4,
        *,
        transposed: bool = False,
        starts: Tensor | None = None,
        epilogue: Epilogue | None = None,
        int8: bool = False,
    ) -> Product:
        other = super().prepare_matmul4(x, weight, transposed=transposed, starts=starts, epilogue=epilogue)
        if not weight.packed.numel():
            return other
        if starts is None and not transposed:
            other = functools.partial(gemm.by_strips, self._kernels)
        bound = self._bind(x.dtype, weight, transposed, epilogue, int8 and not transposed)
        return bound.product(other, self._most_tokens(x.dtype, transposed) * math.prod(weight.shape[:-2]))

    def _bind(
        self, dtype: torch.dtype, weight: Weight4, transposed: bool, epilogue: Epilogue | None, int8: bool
    ) -> Matmul4:
        few_tokens = _FEW_TOKENS[self._kernel] if self._kernel else None
        return Matmul4(self._kernels, dtype, weight, transposed, epilogue, int8, few_tokens)

    def _most_tokens(self, dtype: torch.dtype, transposed: bool) -> float:
        if self._kernel:
            return 0 if self._kernel == "gemm" else math.inf
        return gemm.most_tokens(self._selection.features, dtype, transposed)

    def quantize_rows(self, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._int8.quantize_rows(x, threshold) if x.numel() else super().quantize_rows(x, threshold)

    def _takes_int8(self, tokens: int, weight: Tensor) -> bool:
        return 0 < tokens <= self._most_int8_tokens and weight.numel() > 0

    def integer_product(self, codes: Tensor, weight: Tensor, out: Tensor) -> None:
        if not self._takes_int8(len(codes), weight):
            return super().integer_product(codes, weight, out)
        self._int8.multiply(weight8(weight, None, None, torch.float32), codes, None, None, None, out)

    def scaled_product(
        self,
        rows: Weight8,
        weight: Weight8,
        bias: Tensor | None,
        dtype: torch.dtype,
        x: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Tensor:
        if not self._takes_int8(len(rows.codes), weight.codes):
            return super().scaled_product(rows, weight, bias, dtype, x, columns)
        out = rows.codes.new_empty((len(rows.codes), len(weight.codes)), dtype=dtype)
        return self._int8.multiply(weight8(*weight, bias, dtype), *rows, x, columns, out)

    def prepare_int8(self, x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float) -> Int8Product:
        inherited = super().prepare_int8(x, weight, bias, threshold)
        if not weight.codes.numel():
            return inherited
        struct, (n, k) = weight8(*weight, bias, x.dtype), weight.codes.shape
        return self._int8.layer(struct, n, float(threshold), inherited, self._most_int8_tokens * k)

    def prepare_step(self, settings: Settings, batch: Batch) -> CpuStep:
        return CpuStep(self._kernels, batch)

    def route_matmul4(self, x: Tensor, weight: Weight4, *, starts: Tensor | None = None) -> Route:
        if not weight.packed.numel():
            return super().route_matmul4(x, weight, starts=starts)
        tokens = ceil_div(math.prod(x.shape[:-1]), math.prod(weight.shape[:-2]))
        if tokens > self._most_tokens(x.dtype, False):
            return Route(self.name, self.plugin, f"dequantize_4bit_{self.level}", "torch's GEMM")
        kernel, format = self._bind(x.dtype, weight, False, None, False).plan(tokens)
        return Route(self.name, self.plugin, f"matmul4_{self.level}", f"{kernel} of {format}")

    def route_int8(self, x: Tensor, weight: Weight8, threshold: float) -> Route:
        if not (x.numel() and weight.codes.numel()):
            return super().route_int8(x, weight, threshold)
        if not self._takes_int8(math.prod(x.shape[:-1]), weight.codes):
            return Route(self.name, self.plugin, f"quantize_rows_{self.level}", "torch's GEMM")
        return Route(self.name, self.plugin, f"int8_product_{self.level}")

    def route(self, method: str, dtype: torch.dtype) -> Route:
        return Route(self.name, self.plugin, f"{method.replace('gather', 'dequantize')}_{self.level}")
