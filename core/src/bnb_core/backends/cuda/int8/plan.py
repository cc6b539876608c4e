"""Chooses the kernels and grids of LLM.int8."""

from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple

import torch

from ....formats.sizes import ceil_div
from ....plugins.cuda.table import int8 as table
from ....plugins.cuda.table.int8 import TILE as TILE
from ..runtime.gpu import TYPE_NAMES, Gpu
from ..runtime.launcher import Argument, Grid, Launcher

# Up to these sizes each row's CTA looks through the whole input for outliers, which saves two launches.
_SCAN_ROWS, _SCAN_ELEMENTS = 64, 2**18 - 1
# Longer rows could overflow the tensor cores' int32 sums.
_LONGEST_TENSOR_CORE_ROW = 2**17 - 16
# From this many input rows on, up to this many outlier columns are gathered once for all of Hopper's tiles.
_GATHER_ROWS, _GATHERED_COLUMNS = 256, 512
# Without tensor cores for int8, torch's GEMM serves more input rows than this.
_MOST_GENERAL_ROWS = 96
_STAGE_BYTES = 2 * TILE * TILE
_MMA_BYTES = table.MMA_STAGES * _STAGE_BYTES + table.STAGE_ALIGNMENT
_WGMMA_BYTES = table.WGMMA_RING_BYTES + table.STAGE_ALIGNMENT


class Launch(NamedTuple):
    """A kernel with its grid, waiting for its arguments."""

    kernel: Launcher
    geometry: tuple[Grid, int, int]

    def bind(self, dependent: bool = False, /, **arguments: Argument | EllipsisType) -> Callable[..., None]:
        return self.kernel.bind(*self.geometry, dependent, **arguments)

    def __str__(self) -> str:
        (across, down, _), threads, shared_bytes = self.geometry
        return f"{across * down} CTAs of {threads} threads, {shared_bytes} bytes of shared memory"


def _launch(gpu: Gpu, name: str, ctas: int, threads: int, shared_bytes: int = 0, ctas_down: int = 1) -> Launch:
    return Launch(gpu.kernel(name), ((ctas, ctas_down, 1), threads, shared_bytes))


def plan_quantize(gpu: Gpu, dtype: torch.dtype, m: int, k: int) -> tuple[Launch | None, Launch]:
    """`int8_flag`, if outliers need it, and `int8_quantize`."""
    kind, groups, flag = TYPE_NAMES[dtype], ceil_div(k, 8), None
    if m > _SCAN_ROWS or m * k > _SCAN_ELEMENTS:
        across = ceil_div(groups, table.FLAG_THREADS)
        down = min(ceil_div(m, 8), ceil_div(16 * gpu.multiprocessors, across))
        flag = _launch(gpu, f"int8_flag_{kind}", across, table.FLAG_THREADS, ctas_down=down)
    # Few rows want the least latency; many want several loads in flight in each thread.
    warps = ceil_div(groups, 32 if m <= gpu.multiprocessors else 128)
    return flag, _launch(gpu, f"int8_quantize_{kind}", m, min(32 * warps, table.ROW_THREADS))


def plan_dequantize(gpu: Gpu, dtype: torch.dtype, m: int, k: int) -> Launch:
    return _launch(gpu, f"int8_dequantize_{TYPE_NAMES[dtype]}", m, min(32 * ceil_div(k, 1024), table.DECODE_THREADS))


class ProductPlan(NamedTuple):
    launch: Launch
    may_overlap: bool = True  # the kernel before it, by programmatic dependent launch
    # For `int8_wgmma`, which takes tensor maps.
    uses_maps: bool = False
    gather: Launch | None = None
    capacity: int = 0


def _stream(gpu: Gpu, kind: str, m: int, n: int, k: int) -> ProductPlan:
    tokens, rows, resident = (8, 16, 28) if m <= 8 else (16, 16, 28) if m <= 16 else (32, 32, 16)
    ctas, steps = ceil_div(n, rows) * ceil_div(m, tokens), ceil_div(k, table.STREAM_STEP)
    # Warps share out a row evenly, as many as let all CTAs be resident at once.
    warp_bytes = 4 * tokens * (rows + table.STREAM_PADDING)
    resident = min(resident, gpu.shared_per_block // warp_bytes)
    most = max(2, min(resident * gpu.multiprocessors // ctas, resident, table.STREAM_THREADS // 32))
    warps = ceil_div(steps, ceil_div(steps, most))
    return ProductPlan(_launch(gpu, f"int8_stream_{kind}_{tokens}", ctas, 32 * warps, warps * warp_bytes))


def _wgmma(gpu: Gpu, kind: str, m: int, n: int, k: int) -> ProductPlan:
    down, ctas = ceil_div(m, TILE), gpu.multiprocessors
    narrow, wide = down * ceil_div(n, TILE), down * ceil_div(n, 2 * TILE)
    # A round of narrow tiles takes a little more than half as long as one of wide tiles.
    width, tiles = (TILE, narrow) if 0.6 * ceil_div(narrow, ctas) < ceil_div(wide, ctas) else (2 * TILE, wide)
    launch = _launch(gpu, f"int8_wgmma_{kind}_{width}", min(tiles, ctas), table.WGMMA_THREADS, _WGMMA_BYTES)
    if kind == "i32" or m < _GATHER_ROWS:
        return ProductPlan(launch, uses_maps=True)
    warps = ceil_div(m, table.GATHER_ROWS) + ceil_div(n, table.GATHER_ROWS)
    gather = _launch(gpu, f"int8_gather_{kind}", ceil_div(32 * warps, table.GATHER_THREADS), table.GATHER_THREADS)
    return ProductPlan(launch, uses_maps=True, gather=gather, capacity=min(_GATHERED_COLUMNS, k // 4))


def _has_tiles(gpu: Gpu) -> bool:
    return not gpu.families.isdisjoint(("int8_turing", "int8_mma"))


def prefers_gemm(gpu: Gpu, dtype: torch.dtype, m: int) -> bool:
    """Whether decoding both operands for torch's GEMM beats the general kernel.

    From sm_70 on that kernel has `dp4a`, which is quicker than a GEMM of any type but float16.
    """
    return m > _MOST_GENERAL_ROWS and not _has_tiles(gpu) and (dtype is torch.float16 or gpu.arch < 70)


def plan_product(gpu: Gpu, dtype: torch.dtype, m: int, n: int, k: int, misalignment: int) -> ProductPlan:
    """`misalignment` is zero if both matrices start at a multiple of 16 bytes."""
    kind, families = TYPE_NAMES.get(dtype, "i32"), gpu.families
    if misalignment or k % 16 or k > _LONGEST_TENSOR_CORE_ROW or not _has_tiles(gpu):
        ctas = ceil_div(m, table.GENERAL_TOKENS) * ceil_div(n, table.GENERAL_ROWS * table.GENERAL_THREADS // 32)
        launch = _launch(gpu, f"int8_general_{kind}", ctas, table.GENERAL_THREADS)
        return ProductPlan(launch, may_overlap=False)
    hopper = not k % TILE and "int8_wgmma" in families
    # Streaming rereads the weights for every 32 rows of input, but tiles need many outputs to fill the GPU.
    few = m <= 32 or ceil_div(m, 32) * ceil_div(n, 32) <= (3 if hopper else 8) * gpu.multiprocessors
    if few and "int8_stream" in families:
        return _stream(gpu, kind, m, n, k)
    if hopper:
        return _wgmma(gpu, kind, m, n, k)
    family, shared_bytes = ("int8_mma", _MMA_BYTES) if "int8_mma" in families else ("int8_turing", _STAGE_BYTES)
    tiles = ceil_div(m, TILE) * ceil_div(n, TILE)
    return ProductPlan(_launch(gpu, f"{family}_{kind}", tiles, table.MMA_THREADS, shared_bytes))
