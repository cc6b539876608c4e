"""The backend of an NVIDIA GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats.optimizer_step import Batch, Settings
from ...formats.scales import Nested, Scales
from ...formats.weight4 import Epilogue, Form4, Weight4
from ...formats.weight8 import OutlierList, Weight8
from ...plugins import PluginError
from ..backend import Backend, Int8Product, Product, Route
from . import codec, gather
from .int8 import launch as int8
from .matmul4 import launch as matmul4
from .optim import launch as optim
from .runtime import paging
from .runtime.gpu import TYPE_NAMES, Gpu, gpu_at


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None  # ROCm calls its devices "cuda" too


def open_backend(device: torch.device, pinned: bool) -> Backend | None:
    """None unless a plugin serves the device. A GPU without one gets a warning, or an error if `pinned`."""
    if not serves(device):
        return None
    gpu = gpu_at(torch.cuda.current_device() if device.index is None else device.index)
    if gpu is None and pinned:
        raise PluginError(
            f"BNB_CORE_BACKEND=cuda, but no kernel plugin serves {device}. For the fix, run: python -m bnb_core doctor"
        )
    return None if gpu is None else CudaBackend(gpu)


class DriverOnly(Backend):
    """The reference on an NVIDIA GPU. Paging needs the driver but no kernels, so it works without a plugin."""

    can_page = True

    def allocate_paged(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return paging.allocate(shape, dtype, torch.cuda.current_device() if device.index is None else device.index)

    def prefetch(self, tensors: Sequence[Tensor], to_cpu: bool = False) -> None:
        if tensors:
            paging.prefetch(tensors, tensors[0].get_device(), to_cpu)


class CudaBackend(DriverOnly):
    """A plugin's kernels on one GPU."""

    name = "cuda"

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.plugin = gpu.plugin.name

    def quantize_4bit(self, x: Tensor, form: Form4) -> Weight4:
        if form.search:
            return super().quantize_4bit(x, form)
        packed, absmax = codec.quantize_4bit(self.gpu, x, form.blocksize, form.quant_type)
        return Weight4(packed, Scales(form.blocksize, absmax), x.shape, form.quant_type)

    def dequantize_4bit(self, weight: Weight4, out: Tensor) -> None:
        if weight.codebook is not None:
            return super().dequantize_4bit(weight, out)
        codec.dequantize_4bit(self.gpu, weight.packed, weight.scales, weight.quant_type, out)

    def quantize_8bit(self, x: Tensor, codebook: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
        return codec.quantize_8bit(self.gpu, x, codebook, blocksize)

    def dequantize_8bit(self, codes: Tensor, scales: Scales, codebook: Tensor, out: Tensor) -> None:
        codec.dequantize_8bit(self.gpu, codes, scales, codebook, out)

    def quantize_scales(self, scales: Tensor, codebook: Tensor, group: int) -> Nested:
        if not scales.numel():
            return super().quantize_scales(scales, codebook, group)
        return codec.quantize_scales(self.gpu, scales, codebook, group)

    def gather_4bit(self, rows: Tensor, weight: Weight4, out: Tensor) -> None:
        gather.gather_4bit(self.gpu, rows, weight.packed, weight.scales, weight.quant_type, weight.shape[0], out)

    def gather_int8(self, rows: Tensor, weight: Weight8, out: Tensor) -> None:
        gather.gather_int8(self.gpu, rows, *weight, len(weight.codes), out)

    def prepare_matmul4(
        self,
        x: Tensor,
        weight: Weight4,
        *,
        transposed: bool = False,
        starts: Tensor | None = None,
        epilogue: Epilogue | None = None,
    ) -> Product:
        inherited = super().prepare_matmul4(x, weight, transposed=transposed, starts=starts, epilogue=epilogue)
        if transposed:
            return inherited

        def product(x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None) -> Tensor:
            n, k = weight.shape[-2:]
            arguments = self.gpu, x, weight.packed, weight.scales, n, k, weight.quant_type, epilogue and epilogue.bias
            if launch := matmul4.prepare(*arguments, weight.codebook, starts):
                return launch(x)
            return matmul4.by_gemm(*arguments) if starts is None else inherited(x, weight, starts, epilogue)

        return product

    def quantize_rows(self, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
        if not x.numel():
            return super().quantize_rows(x, threshold)
        codes, scales, outliers = int8.quantize_rows(self.gpu, x, x.shape[0], x.shape[1], threshold)
        return codes, scales, outliers and outliers.columns()

    def dequantize_rows(self, weight: Weight8, dtype: torch.dtype) -> Tensor:
        if not weight.codes.numel():
            return super().dequantize_rows(weight, dtype)
        return int8.dequantize_rows(self.gpu, *weight, weight.codes.shape[0], weight.codes.shape[1], dtype)

    def integer_product(self, codes: Tensor, weight: Tensor, out: Tensor) -> None:
        if not (codes.numel() and weight.numel()):
            return super().integer_product(codes, weight, out)
        int8.integer_product(self.gpu, codes, weight, out, len(codes))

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
        return int8.product(self.gpu, *rows, *weight, bias, dtype, x, columns)

    def prepare_int8(self, x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float) -> Int8Product:
        inherited = super().prepare_int8(x, weight, bias, threshold)

        def product(x: Tensor, weight: Weight8, bias: Tensor | None) -> tuple[Tensor, Tensor | OutlierList | None]:
            if not (x.numel() and weight.codes.numel()):
                return inherited(x, weight, bias)
            return int8.prepare_linear(self.gpu, x, *weight, bias, threshold, math.prod(x.shape[:-1]))(x)

        return product

    def prepare_step(self, settings: Settings, batch: Batch) -> Any:
        return optim.Plan(self.gpu, settings, batch)

    def route_matmul4(self, x: Tensor, weight: Weight4, *, starts: Tensor | None = None) -> Route:
        return Route(self.name, self.plugin)

    def route_int8(self, x: Tensor, weight: Weight8, threshold: float) -> Route:
        return Route(self.name, self.plugin)

    def route(self, method: str, dtype: torch.dtype) -> Route:
        return Route(self.name, self.plugin, f"{method}_{TYPE_NAMES[dtype]}")
