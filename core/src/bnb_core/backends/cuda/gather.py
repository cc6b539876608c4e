"""Launches the kernels that decode chosen rows of a table of `n` rows. `out` is not empty."""

from torch import Tensor

from ...formats.scales import Scales
from ...formats.sizes import ceil_div
from ...plugins.cuda.table.gather import GATHER_THREADS
from .codec import BOOKS, scale_arguments
from .runtime.gpu import TYPE_NAMES, Gpu

_MOST_CTAS = 1 << 16


def _gather(gpu: Gpu, kernel: str, rows: Tensor, codes: Tensor, n: int, out: Tensor, *args: int | bytes) -> None:
    count, k = rows.numel(), out.shape[-1]
    threads = min(GATHER_THREADS, 32 * ceil_div(k, 8 * 32))
    layout = rows.data_ptr(), rows.itemsize == 8, count, n, k, codes.data_ptr(), out.data_ptr()
    gpu.kernel(f"{kernel}_{TYPE_NAMES[out.dtype]}")((min(count, _MOST_CTAS), 1, 1), threads, 0, *layout, *args)


def gather_4bit(gpu: Gpu, rows: Tensor, packed: Tensor, scales: Scales, quant_type: str, n: int, out: Tensor) -> None:
    _gather(gpu, "gather_4bit", rows, packed, n, out, *scale_arguments(scales), BOOKS[quant_type])


def gather_int8(gpu: Gpu, rows: Tensor, codes: Tensor, scales: Tensor, n: int, out: Tensor) -> None:
    _gather(gpu, "gather_int8", rows, codes, n, out, scales.data_ptr())
