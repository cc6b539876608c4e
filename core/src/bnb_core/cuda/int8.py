"""Launches the kernels of LLM.int8. No size may be zero."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..plugins.table import int8 as table
from .gpu import TYPE_NAMES, Gpu
from .tensor_map import planes

# Up to these sizes each row's CTA looks through the whole input for outliers, which saves two launches.
_SCAN_ROWS = 64
_SCAN_ELEMENTS = 2**18
# Up to this many codes share one allocation with the outlier list, which outlives the call.
_SHARED_ELEMENTS = 2**16
# Longer rows could overflow the tensor cores' int32 sums.
_LONGEST_TENSOR_CORE_ROW = 2**17 - 16
# From this many input rows on, up to this many outlier columns are gathered once for all of Hopper's tiles.
_GATHER_ROWS, _GATHERED_COLUMNS = 256, 512

# As the kernels' headers state them.
_GENERAL_TOKENS, _GENERAL_ROWS = 8, 32
_STREAM_STEP = 128
_TILE = 128
_MMA_SHARED, _WGMMA_SHARED = 97 * 1024, 193 * 1024


class _Input(NamedTuple):
    """A quantized input. The first four fields are pointers, 0 for none."""

    codes: int
    scales: int
    values: int
    outliers: int
    rows: int
    readable_rows: int  # how many the memory of the codes has room for
    fresh: bool = False  # whether the last kernel launched was the one that quantized it


class OutlierList(NamedTuple):
    """Outlier columns as kernels pass them on: an int32 count, then that many ascending column numbers."""

    words: Tensor

    def columns(self) -> Tensor:
        """Waits for the GPU."""
        return self.words[1 : 1 + int(self.words[0])].long()


def _quantize(gpu: Gpu, x: Tensor, codes: int, scales: int, outliers: int, m: int, k: int, threshold: float) -> None:
    kind, pointer, flags = TYPE_NAMES[x.dtype], x.data_ptr(), None
    groups = -(-k // 8)
    if threshold and (m > _SCAN_ROWS or m * k >= _SCAN_ELEMENTS):
        flags = x.new_zeros(-(-k // 32), dtype=torch.int32)
        across = -(-groups // table.FLAG_THREADS)
        down = min(-(-m // 8), -(-16 * gpu.multiprocessors // across))
        launch = gpu.kernel(f"int8_flag_{kind}")
        launch((across, down, 1), table.FLAG_THREADS, 0, pointer, flags.data_ptr(), m, k, threshold)
    # Few rows want the least latency; many want several loads in flight in each thread.
    warps = -(-groups // (32 if m <= gpu.multiprocessors else 128))
    arguments = pointer, 0 if flags is None else flags.data_ptr(), codes, scales, outliers, m, k, threshold or math.nan
    launch = gpu.kernel(f"int8_quantize_{kind}")
    launch((m, 1, 1), min(32 * warps, table.ROW_THREADS), 0, *arguments, early=gpu.starts_early)


def quantize_rows(gpu: Gpu, x: Tensor, m: int, k: int, threshold: float) -> tuple[Tensor, Tensor, OutlierList | None]:
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    words = x.new_empty(1 + k, dtype=torch.int32) if threshold else None
    _quantize(gpu, x, codes.data_ptr(), scales.data_ptr(), 0 if words is None else words.data_ptr(), m, k, threshold)
    return codes, scales, None if words is None else OutlierList(words)


def dequantize_rows(gpu: Gpu, codes: Tensor, scales: Tensor, m: int, k: int, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(codes.shape, dtype=dtype)
    threads = min(32 * -(-k // 1024), table.DECODE_THREADS)
    launch = gpu.kernel(f"int8_dequantize_{TYPE_NAMES[dtype]}")
    launch((m, 1, 1), threads, 0, codes.data_ptr(), scales.data_ptr(), out.data_ptr(), k)
    return out


def _stream(gpu: Gpu, kind: str, arguments: tuple[int, ...], m: int, n: int, k: int, early: bool) -> None:
    tokens, rows, resident = (8, 16, 28) if m <= 8 else (16, 16, 28) if m <= 16 else (32, 32, 16)
    ctas, steps = -(-n // rows) * -(-m // tokens), -(-k // _STREAM_STEP)
    # Warps share out a row evenly, as many as let all CTAs be resident at once.
    most = max(2, min(resident * gpu.multiprocessors // ctas, table.STREAM_THREADS // 32))
    warps = -(-steps // -(-steps // most))
    launch = gpu.kernel(f"int8_stream_{kind}_{tokens}")
    launch((ctas, 1, 1), 32 * warps, 4 * warps * tokens * (rows + 4), *arguments, early=early)


def _mma(gpu: Gpu, kind: str, arguments: tuple[int, ...], m: int, n: int) -> None:
    grid = -(-m // _TILE) * -(-n // _TILE), 1, 1
    gpu.kernel(f"int8_mma_{kind}")(grid, table.MMA_THREADS, _MMA_SHARED, *arguments, early=gpu.starts_early)


def _wgmma(gpu: Gpu, kind: str, arguments: tuple[int, ...], out: Tensor, readable: int) -> None:
    codes, _, x, outliers, weight, _, _, _, m, n, k = arguments
    maps = [planes(gpu.device, pointer, rows, k, _TILE, _TILE, 1) for pointer, rows in ((codes, readable), (weight, n))]
    capacity = min(_GATHERED_COLUMNS, k // 4) if outliers and m >= _GATHER_ROWS else 0
    if capacity:
        gathered = out.new_empty((m + n, capacity), dtype=torch.int32)
        warps = -(-m // 8) + -(-n // 8)
        grid = -(-32 * warps // table.GATHER_THREADS), 1, 1
        launch = gpu.kernel(f"int8_gather_{kind}")
        launch(grid, table.GATHER_THREADS, 0, x, weight, outliers, gathered.data_ptr(), m, n, k, capacity, early=True)
    maps.append(planes(gpu.device, gathered.data_ptr(), m + n, 4 * capacity, _TILE, _TILE, 1) if capacity else maps[0])

    down, ctas = -(-m // _TILE), gpu.multiprocessors
    narrow, wide = down * -(-n // _TILE), down * -(-n // (2 * _TILE))
    # A round of narrow tiles takes a little more than half as long as one of wide tiles.
    width, tiles = (_TILE, narrow) if 0.6 * -(-narrow // ctas) < -(-wide // ctas) else (2 * _TILE, wide)
    launch = gpu.kernel(f"int8_wgmma_{kind}_{width}")
    launch((min(tiles, ctas), 1, 1), table.WGMMA_THREADS, _WGMMA_SHARED, *maps, capacity, *arguments, early=True)


def _multiply(gpu: Gpu, source: _Input, weight: Tensor, scales: int, bias: Tensor | None, out: Tensor) -> None:
    m, (n, k) = source.rows, weight.shape
    kind, pointer, families = TYPE_NAMES.get(out.dtype, "i32"), weight.data_ptr(), gpu.families
    arguments = *source[:4], pointer, scales, 0 if bias is None else bias.data_ptr(), out.data_ptr(), m, n, k
    if (k | pointer | source.codes) % 16 or k > _LONGEST_TENSOR_CORE_ROW or "int8_mma" not in families:
        ctas = -(-m // _GENERAL_TOKENS) * -(-n // _GENERAL_ROWS)
        gpu.kernel(f"int8_general_{kind}")((ctas, 1, 1), table.GENERAL_THREADS, 0, *arguments)
        return
    hopper = not k % _TILE and "int8_wgmma" in families
    # Streaming rereads the weights for every 32 rows of input, but tiles need many outputs to fill the GPU.
    few = m <= 32 or -(-m // 32) * -(-n // 32) <= (3 if hopper else 8) * gpu.multiprocessors
    if few and "int8_stream" in families:
        _stream(gpu, kind, arguments, m, n, k, source.fresh and gpu.starts_early)
    elif hopper:
        _wgmma(gpu, kind, arguments, out, source.readable_rows)
    else:
        _mma(gpu, kind, arguments, m, n)


def integer_product(gpu: Gpu, codes: Tensor, weight: Tensor, out: Tensor, m: int) -> None:
    _multiply(gpu, _Input(codes.data_ptr(), 0, 0, 0, m, m), weight, 0, None, out)


def product(
    gpu: Gpu,
    codes: Tensor,
    row_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    x: Tensor | None,
    columns: Tensor | None,
) -> Tensor:
    m = len(codes)
    out = codes.new_empty((m, len(weight)), dtype=dtype)
    source = _Input(codes.data_ptr(), row_scales.data_ptr(), 0, 0, m, m)
    if x is not None and columns is not None:
        words = torch.nn.functional.pad(columns.int(), (1, 0), value=len(columns))
        source = source._replace(values=x.data_ptr(), outliers=words.data_ptr())
    _multiply(gpu, source, weight, weight_scales.data_ptr(), bias, out)
    return out


def linear(
    gpu: Gpu, x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, threshold: float, m: int
) -> tuple[Tensor, OutlierList | None]:
    n, k = weight.shape
    # The copy engine is slow to make up the missing rows of a tile.
    readable = m if m <= 32 else -(-m // _TILE) * _TILE
    # Sizes in words, each a multiple of 128 bytes.
    for_list, for_scales, for_codes = (k + 32) & -32, (m + 31) & -32, (readable * k + 3) // 4
    if readable * k <= _SHARED_ELEMENTS:
        words = x.new_empty(for_list + for_scales + for_codes, dtype=torch.int32)
        outliers = words.data_ptr()
        scales = outliers + 4 * for_list
    else:
        words, scratch = (
            x.new_empty(for_list, dtype=torch.int32),
            x.new_empty(for_scales + for_codes, dtype=torch.int32),
        )
        outliers, scales = words.data_ptr(), scratch.data_ptr()
    codes = scales + 4 * for_scales
    if not threshold:
        outliers = 0
    out = x.new_empty((*x.shape[:-1], n))
    _quantize(gpu, x, codes, scales, outliers, m, k, threshold)
    source = _Input(codes, scales, x.data_ptr(), outliers, m, readable, True)
    _multiply(gpu, source, weight, weight_scales.data_ptr(), bias, out)
    return out, OutlierList(words) if threshold else None
