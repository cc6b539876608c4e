"""The backend of a GPU that Triton compiles for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import triton
from torch import Tensor

from bnb_core.backends.backend import Backend, Int8Product, Product, Route
from bnb_core.backends.reference.optim import Step
from bnb_core.backends.triton import report
from bnb_core.formats.optimizer_step import Batch, Settings
from bnb_core.formats.scales import Scales
from bnb_core.formats.weight4 import Epilogue, Form4, Weight4
from bnb_core.formats.weight8 import OutlierList, Weight8

from . import codec, int8
from .launcher import CannotCompile, Launcher
from .matmul4 import Matmul4
from .optim import RULES, TritonStep

F = TypeVar("F", bound=Callable[..., Any])


def _or_inherited(method: F) -> F:
    @functools.wraps(method)
    def call(self: "TritonBackend", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except CannotCompile as error:
            self._give_up(error)
        return getattr(Backend, method.__name__)(self, *args, **kwargs)

    return cast(F, call)


class TritonBackend(Backend):
    """Where a kernel cannot be compiled, it warns once and the reference runs, or it raises if `pinned`.

    `plain` is what would serve the device otherwise. It does the paging, which needs no kernels.
    """

    name = plugin = "triton"
    bias_dtypes = (torch.float32, torch.bfloat16, torch.float16)
    families = frozenset({
        "quantize_4bit", "quantize_8bit", "dequantize", "make_search", "gather_4bit", "gather_int8", "few_tokens",
        "by_tiles", "scale_rows", "encode_rows", "int8_product", "write_words", "step",
    })  # fmt: skip

    def __init__(self, launch: Launcher, pinned: bool, plain: Backend) -> None:
        self.launch, self._pinned, self._plain = launch, pinned, plain
        self._has_warned = False
        self.can_page = plain.can_page

    def __str__(self) -> str:
        target = self.launch.target
        # Intel's description of an architecture is a long table.
        arch = "" if isinstance(target.arch, dict) else f" {target.arch}"
        return f"Triton {triton.__version__} compiles for {target.backend}{arch}, with warps of {target.warp_size}"

    def _give_up(self, error: CannotCompile) -> None:
        if self._pinned or not self._has_warned:
            report(error.reason, self._pinned, "some operations")
            self._has_warned = True

    def _guarded(self, product: F, inherited: F) -> F:
        def call(*operands: Any) -> Any:
            try:
                return product(*operands)
            except CannotCompile as error:
                self._give_up(error)
            return inherited(*operands)

        return cast(F, call)

    @_or_inherited
    def quantize_4bit(self, x: Tensor, form: Form4) -> Weight4:
        if form.search:
            return super().quantize_4bit(x, form)
        return codec.quantize_4bit(self.launch, x, form)

    @_or_inherited
    def dequantize_4bit(self, weight: Weight4, out: Tensor) -> None:
        codec.dequantize_4bit(self.launch, weight, out)

    @_or_inherited
    def quantize_8bit(self, x: Tensor, codebook: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
        return codec.quantize_8bit(self.launch, x, codebook, blocksize)

    @_or_inherited
    def dequantize_8bit(self, codes: Tensor, scales: Scales, codebook: Tensor, out: Tensor) -> None:
        codec.dequantize_8bit(self.launch, codes, scales, codebook, out)

    @_or_inherited
    def gather_4bit(self, rows: Tensor, weight: Weight4, out: Tensor) -> None:
        codec.gather_4bit(self.launch, rows, weight, out)

    @_or_inherited
    def gather_int8(self, rows: Tensor, weight: Weight8, out: Tensor) -> None:
        codec.gather_int8(self.launch, rows, weight, out)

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
        inherited = super().prepare_matmul4(x, weight, transposed=transposed, starts=starts, epilogue=epilogue)
        if not weight.packed.numel():
            return inherited
        return self._guarded(cast(Product, Matmul4(self.launch, x.dtype, weight, transposed)), inherited)

    @_or_inherited
    def quantize_rows(self, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
        if not x.numel():
            return super().quantize_rows(x, threshold)
        rows, outliers = int8.quantize_rows(self.launch, x, threshold)
        return *rows, None if outliers is None else outliers.columns()

    @_or_inherited
    def dequantize_rows(self, weight: Weight8, dtype: torch.dtype) -> Tensor:
        out = weight.scales.new_empty(weight.codes.shape, dtype=dtype)
        codec.gather_int8(self.launch, None, weight, out)
        return out

    @_or_inherited
    def integer_product(self, codes: Tensor, weight: Tensor, out: Tensor) -> None:
        if not _takes_int8(codes, weight):
            return super().integer_product(codes, weight, out)
        int8.multiply(self.launch, (codes, None), (weight, None), out)

    @_or_inherited
    def scaled_product(
        self,
        rows: Weight8,
        weight: Weight8,
        bias: Tensor | None,
        dtype: torch.dtype,
        x: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Tensor:
        if not _takes_int8(rows.codes, weight.codes):
            return super().scaled_product(rows, weight, bias, dtype, x, columns)
        outliers = None
        if x is not None and columns is not None and len(columns):
            outliers = OutlierList(torch.cat([columns.new_full((1,), len(columns)), columns]).int())
        out = rows.codes.new_empty((len(rows.codes), len(weight.codes)), dtype=dtype)
        return int8.multiply(self.launch, rows, weight, out, bias, x, outliers)

    def prepare_int8(self, x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float) -> Int8Product:
        inherited = super().prepare_int8(x, weight, bias, threshold)

        def product(x: Tensor, weight: Weight8, bias: Tensor | None) -> tuple[Tensor, Tensor | OutlierList | None]:
            if not _takes_int8(x, weight.codes):
                return inherited(x, weight, bias)
            rows, outliers = int8.quantize_rows(self.launch, x, threshold)
            out = x.new_empty((*x.shape[:-1], weight.codes.shape[0]))
            return int8.multiply(self.launch, rows, weight, out, bias, x, outliers), outliers

        return self._guarded(cast(Int8Product, product), inherited)

    def prepare_step(self, settings: Settings, batch: Batch) -> Step:
        if settings.rule.name not in RULES:
            return super().prepare_step(settings, batch)
        return TritonStep(self.launch, batch, self._give_up)

    def is_capturing(self, device: torch.device) -> bool:
        return self.launch.is_capturing()

    def allocate_paged(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._plain.allocate_paged(shape, dtype, device)

    def prefetch(self, tensors: Sequence[Tensor], to_cpu: bool = False) -> None:
        self._plain.prefetch(tensors, to_cpu)

    def variants(self, used: set[str]) -> dict[str, Backend]:
        # Pinned, or the reference would pass the trial of a kernel that does not compile.
        # With one multiprocessor, a small weight gets the plans of a large one.
        counts = {"": self.launch.multiprocessors, "as a large weight": 1}
        return {
            name: TritonBackend(self.launch.recording(used, count), True, self._plain)
            for name, count in counts.items()
            if not name or self.launch.multiprocessors > 1
        }

    def route_matmul4(self, x: Tensor, weight: Weight4, *, starts: Tensor | None = None) -> Route:
        if not weight.packed.numel():
            return super().route_matmul4(x, weight, starts=starts)
        plan = Matmul4(self.launch, x.dtype, weight, False).plan(math.prod(x.shape[:-1]))
        if plan is None:
            return self._route("dequantize", "torch's GEMM")
        return self._route(plan.kernel.fn.__name__, str(plan))

    def route_int8(self, x: Tensor, weight: Weight8, threshold: float) -> Route:
        if not _takes_int8(x, weight.codes):
            return super().route_int8(x, weight, threshold)
        tokens, width, _ = int8.tile_for(math.prod(x.shape[:-1]))
        return self._route("int8_product", f"tiles of {tokens} × {width}")

    def route(self, method: str, dtype: torch.dtype) -> Route:
        return self._route(method.replace("dequantize_4bit", "dequantize"))

    def _route(self, kernel: str, plan: str = "") -> Route:
        doubt = "some kernels did not compile, and the reference runs in their place" if self._has_warned else ""
        return Route(self.name, self.plugin, kernel, "; ".join(filter(None, [plan, doubt])) or None)


def _takes_int8(x: Tensor, weight: Tensor) -> bool:
    return x.numel() > 0 and weight.numel() > 0 and weight.shape[1] <= int8.MOST_COLUMNS
