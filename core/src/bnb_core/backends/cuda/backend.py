"""The backend of an NVIDIA GPU."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import rotation
from ...formats.optimizer_step import Batch, Settings
from ...formats.projection import Projection
from ...formats.scales import Nested, Scales
from ...formats.weight4 import Epilogue, Form4, Weight4
from ...formats.weight8 import Weight8
from ...plugins.cuda.table import FAMILIES
from ..backend import Backend, Int8Product, Product, Route
from . import attention, codec, gather
from .int8.launch import Int8Launcher
from .matmul4 import tuned
from .matmul4.joined import JoinedLauncher
from .matmul4.large_plan import LargePlan
from .matmul4.launch import Forced, Matmul4Launcher
from .matmul4.low_rank import LowRankLauncher
from .matmul4.plan import Plan
from .matmul4.transposed import TransposedLauncher
from .matmul4.transposed_plan import TransposedPlan
from .optim import launch as optim
from .rotated.launch import RotatedLauncher
from .runtime import paging
from .runtime.gpu import TYPE_NAMES, Gpu, gpu_at
from .runtime.launcher import allocator

# The shared memory that a CTA can have on every GPU from sm_80 on.
_PORTABLE_SHARED_BYTES = 99 << 10


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None  # ROCm calls its devices "cuda" too


def open_backend(device: torch.device, pinned: bool) -> Backend | None:
    """None unless a plugin serves the device. A GPU without one gets a warning, or an error if `pinned`."""
    if not serves(device):
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    gpu = gpu_at(index, "BNB_CORE_BACKEND=cuda" if pinned else None)
    return None if gpu is None else CudaBackend(gpu, tuning=tuned.load(gpu))


class DriverOnly(Backend):
    """The reference on an NVIDIA GPU. Paging needs the driver but no kernels, so it works without a plugin."""

    can_page = True

    def allocate_paged(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return paging.allocate(shape, dtype, torch.cuda.current_device() if device.index is None else device.index)

    def prefetch(self, tensors: Sequence[Tensor], to_cpu: bool = False) -> None:
        if tensors:
            paging.prefetch(tensors, tensors[0].get_device(), to_cpu)


class CudaBackend(DriverOnly):
    """A plugin's kernels on one GPU, with the plans that it has made for each shape.

    `limited`, `with_route` and `with_plan` return another backend, to pass to `bnb_core.backends.using`. It has no
    tuned plans.
    """

    name = "cuda"
    bias_dtypes = (torch.float32, torch.bfloat16, torch.float16)

    def __init__(self, gpu: Gpu, forced: Forced = None, tuning: tuned.Tuning | None = None) -> None:
        self.gpu = gpu
        self.plugin, self.families = gpu.plugin.name, gpu.families
        self.transposed = TransposedLauncher(gpu, forced)
        self.matmul4 = Matmul4Launcher(gpu, forced, tuning)
        self.joined = JoinedLauncher(gpu)
        self.low_rank = LowRankLauncher(self.matmul4, self.transposed)
        self.int8 = Int8Launcher(gpu)
        self.rotated = RotatedLauncher(gpu)
        if "rotated_wgmma" in gpu.families:  # Hopper multiplies much faster than it reads
            self.fewest_rotated_rows = 1024

    def limited(
        self,
        *,
        without: Iterable[str] = (),
        multiprocessors: int | None = None,
        shared_bytes: int | None = None,
        dependent_launch: bool = True,
    ) -> "CudaBackend":
        """Plans as for a GPU `without` some families of kernels, with another number of multiprocessors, with less
        shared memory for a CTA, or without programmatic dependent launch."""
        lesser = self.gpu.limited(without, multiprocessors, shared_bytes, dependent_launch)
        return CudaBackend(lesser, self.matmul4.forced)

    def with_route(self, route: str) -> "CudaBackend":
        """`portable` serves products as on an RTX card, and `general` as on a GPU before sm_75. With `gemm`, every
        4-bit product dequantizes its weight for torch's GEMM."""
        if route == "gemm":
            return CudaBackend(self.gpu, "gemm")
        if route not in ("portable", "general"):
            raise ValueError(f"There is no route {route!r}; choose portable, general or gemm")
        arch = "89" if route == "portable" else "70"
        without = [name for name, family in FAMILIES.items() if not family.builds_for(arch)]
        return self.limited(without=without, shared_bytes=_PORTABLE_SHARED_BYTES, dependent_launch=False)

    def with_plan(self, plan: Plan | LargePlan | TransposedPlan) -> "CudaBackend":
        """Runs every 4-bit product by one of `matmul4.candidates`, or every transposed one by one of
        `transposed.candidates`. A product that it does not fit raises."""
        return CudaBackend(self.gpu, plan)

    def variants(self, used: set[str]) -> dict[str, Backend]:
        whole = CudaBackend(self.gpu.recording(used))
        # With so few multiprocessors, small operands reach the kernels that large ones get.
        small = whole.limited(multiprocessors=2)
        routes = {f"{route} route": small.with_route(route) for route in ("portable", "general", "gemm")}
        return {"": whole, "2 multiprocessors": small, **routes}

    def new_empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return allocator(self.gpu.index, dtype, *shape)(like)

    def quantize_4bit(self, x: Tensor, form: Form4) -> Weight4:
        quantize = codec.search_4bit if form.search else codec.quantize_4bit
        packed, absmax = quantize(self.gpu, x, form.blocksize, form.quant_type)
        return Weight4(packed, Scales(form.blocksize, absmax), x.shape, form.quant_type)

    def dequantize_4bit(self, weight: Weight4, out: Tensor) -> None:
        if weight.codebook is not None:
            return super().dequantize_4bit(weight, out)
        codec.dequantize_4bit(self.gpu, weight, out)

    def quantize_8bit(self, x: Tensor, codebook: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
        return codec.quantize_8bit(self.gpu, x, codebook, blocksize)

    def dequantize_8bit(self, codes: Tensor, scales: Scales, codebook: Tensor, out: Tensor) -> None:
        codec.dequantize_8bit(self.gpu, codes, scales, codebook, out)

    def quantize_scales(self, scales: Tensor, codebook: Tensor, group: int) -> Nested:
        if not scales.numel():
            return super().quantize_scales(scales, codebook, group)
        return codec.quantize_scales(self.gpu, scales, codebook, group)

    def gather_4bit(self, rows: Tensor, weight: Weight4, out: Tensor) -> None:
        gather.gather_4bit(self.gpu, rows, weight, out)

    def gather_int8(self, rows: Tensor, weight: Weight8, out: Tensor) -> None:
        gather.gather_int8(self.gpu, rows, weight, out)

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
        return (self.transposed if transposed else self.matmul4).prepare(x.dtype, weight, epilogue, inherited)

    def adapted_4bit(
        self, x: Tensor, weight: Weight4, bias: Tensor | None, left: Tensor, right: Tensor, transposed: bool = False
    ) -> Tensor | None:
        return self.low_rank.multiply(x, weight, bias, left, right, transposed)

    def add_transposed_4bit(self, x: Tensor, weight: Weight4, total: Tensor) -> None:
        if not self.transposed.add(x, weight, total):
            super().add_transposed_4bit(x, weight, total)

    def rotates(self, rows: int, weight: Weight4) -> bool:
        return rows >= self.fewest_rotated_rows and rotation.fits(weight) and self.rotated.takes(weight)

    def rotate_input(self, x: Tensor) -> Weight8:
        return self.rotated.rotate_input(x)

    def rotate_4bit(self, weight: Weight4, transposed: bool) -> Weight8:
        return self.rotated.rotate_4bit(weight, transposed)

    def rotated_product(
        self, rows: Weight8, weight: Weight8, bias: Tensor | None, dtype: torch.dtype,
        extra: rotation.LowRank | None = None, total: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        return self.rotated.rotated_product(rows, weight, bias, dtype, extra, total)

    def project_4bit(self, x: Tensor, layers: Sequence[Projection]) -> list[Tensor] | None:
        return None if self.matmul4.forced else self.joined.project(x, layers)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, place: Tensor, mask: Tensor,
        scale: float,
    ) -> Tensor:  # fmt: skip
        if attention.serves(self.gpu, query, key, value, keys, values):
            return attention.attend(self.gpu, query, key, value, keys, values, place, mask, scale)
        return super().attend(query, key, value, keys, values, place, mask, scale)

    def quantize_rows(self, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
        if not x.numel():
            return super().quantize_rows(x, threshold)
        codes, scales, outliers = self.int8.quantize_rows(x, threshold)
        return codes, scales, outliers and outliers.columns()

    def dequantize_rows(self, weight: Weight8, dtype: torch.dtype) -> Tensor:
        if not weight.codes.numel():
            return super().dequantize_rows(weight, dtype)
        return self.int8.dequantize_rows(weight, dtype)

    def integer_product(self, codes: Tensor, weight: Tensor, out: Tensor) -> None:
        if not (codes.numel() and weight.numel()):
            return super().integer_product(codes, weight, out)
        self.int8.integer_product(codes, weight, out)

    def scaled_product(
        self,
        rows: Weight8,
        weight: Weight8,
        bias: Tensor | None,
        dtype: torch.dtype,
        x: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Tensor:
        if not (rows.codes.numel() and weight.codes.numel()):
            return super().scaled_product(rows, weight, bias, dtype, x, columns)
        return self.int8.scaled_product(rows, weight, bias, dtype, x, columns)

    def prepare_int8(self, x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float) -> Int8Product:
        inherited = super().prepare_int8(x, weight, bias, threshold)
        return self.int8.prepare(x.dtype, weight, bias, threshold, inherited) if weight.codes.numel() else inherited

    def prepare_step(self, settings: Settings, batch: Batch) -> Any:
        return optim.Plan(self.gpu, settings, batch)

    def route_matmul4(self, x: Tensor, weight: Weight4, *, starts: Tensor | None = None) -> Route:
        return Route(self.name, self.plugin, *self.matmul4.describe(x, weight))

    def route_rotated(self, x: Tensor, weight: Weight4) -> Route:
        return Route(self.name, self.plugin, self.rotated.kernel_for(x, weight), rotation.DESCRIPTION)

    def route_int8(self, x: Tensor, weight: Weight8, threshold: float) -> Route:
        if not (x.numel() and weight.codes.numel()):
            return super().route_int8(x, weight, threshold)
        return Route(self.name, self.plugin, *self.int8.describe(x, weight))

    def route(self, method: str, dtype: torch.dtype) -> Route:
        return Route(self.name, self.plugin, f"{method}_{TYPE_NAMES[dtype]}")
