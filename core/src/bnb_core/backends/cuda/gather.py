"""Launches the kernels that decode chosen rows of a table. `out` is not empty."""

from torch import Tensor

from ...formats.sizes import ceil_div
from ...formats.weight4 import Weight4
from ...formats.weight8 import Weight8
from ...plugins.cuda.table.gather import GATHER_THREADS
from .codec import CODEBOOKS, pack_scales
from .runtime.gpu import TYPE_NAMES, Gpu
from .runtime.launcher import Argument

_MOST_CTAS = 1 << 16


def _gather(gpu: Gpu, kernel: str, rows: Tensor, codes: Tensor, n: int, out: Tensor, **arguments: Argument) -> None:
    count, k = rows.numel(), out.shape[-1]
    grid, threads = (min(count, _MOST_CTAS), 1, 1), min(GATHER_THREADS, 32 * ceil_div(k, 8 * 32))
    gpu.kernel(f"{kernel}_{TYPE_NAMES[out.dtype]}")(
        grid,
        threads,
        rows=rows.data_ptr(),
        wide=rows.itemsize == 8,
        count=count,
        n=n,
        k=k,
        codes=codes.data_ptr(),
        out=out.data_ptr(),
        **arguments,
    )


def gather_4bit(gpu: Gpu, rows: Tensor, weight: Weight4, out: Tensor) -> None:
    scales, codebook = pack_scales(weight.scales), CODEBOOKS[weight.quant_type]
    _gather(gpu, "gather_4bit", rows, weight.packed, weight.shape[0], out, scales=scales, codebook=codebook)


def gather_int8(gpu: Gpu, rows: Tensor, weight: Weight8, out: Tensor) -> None:
    _gather(gpu, "gather_int8", rows, weight.codes, weight.codes.shape[0], out, scales=weight.scales.data_ptr())
