"""Binds the kernels that rotate an operand and round it to int8. Pointers are integers."""

from collections.abc import Callable

import torch
from torch import Tensor

from ....formats.sizes import ceil_div
from ....plugins.cuda.table import rotated as table
from ....plugins.cuda.table.int8 import TILE
from ..codec import CODEBOOKS
from ..runtime.gpu import TYPE_NAMES, Gpu
from ..runtime.launcher import allocator

# Of the packed weight, its `Scales`, the codes, and their scales.
_Rotate = Callable[[int, bytes, int, Tensor], None]


def pitch_for(width: int) -> int:
    """The bytes of a row of codes. Hopper's product takes whole stages."""
    return ceil_div(width, TILE) * TILE


def bind_input(gpu: Gpu, dtype: torch.dtype, m: int, k: int) -> Callable[[int, int, int], None]:
    """A launch of the input, its codes and their scales."""
    pitch, kernel = pitch_for(k), gpu.kernel(f"rotate_input_{TYPE_NAMES[dtype]}")
    threads = 32 * ceil_div(pitch, 32 * table.VALUES_HELD)
    return kernel.bind((m, 1, 1), threads, 0, gpu.has_dependent_launch, x=..., codes=..., scales=..., k=k, pitch=pitch)


def bind_weight(gpu: Gpu, n: int, k: int, quant_type: str, transposed: bool) -> _Rotate:
    return (_bind_columns if transposed else _bind_rows)(gpu, n, k, CODEBOOKS[quant_type])


def _bind_rows(gpu: Gpu, n: int, k: int, codebook: bytes) -> _Rotate:
    team = 32 * ceil_div(k, 32 * table.VALUES_HELD)
    teams = max(1, table.WEIGHT_THREADS // team)
    resident = table.ROW_THREADS // (teams * team) * gpu.multiprocessors
    write = gpu.kernel("rotate_4bit_rows").bind(
        (min(ceil_div(n, teams), resident), 1, 1), teams * team, 0, gpu.has_dependent_launch,
        packed=..., scales=..., codes=..., row_scales=..., codebook=codebook, n=n, k=k, pitch=pitch_for(k),
        teams=teams,
    )  # fmt: skip
    return lambda packed, scales, codes, row_scales: write(packed, scales, codes, row_scales.data_ptr())


def _bind_columns(gpu: Gpu, n: int, k: int, codebook: bytes) -> _Rotate:
    strips, turns = ceil_div(k, table.STRIP), ceil_div(n, table.TURN_ROWS)
    # The CTAs of a strip share out its turns evenly, as many as let all be resident at once.
    most = max(1, table.COLUMN_CTAS * gpu.multiprocessors // strips)
    parts = ceil_div(turns, ceil_div(turns, most))
    measure, write = (
        gpu.kernel(f"rotate_4bit_columns_{writes}").bind(
            (strips, parts, 1), table.WEIGHT_THREADS, table.STAGE_BYTES, gpu.has_dependent_launch,
            packed=..., scales=..., codes=..., column_scales=..., maxima=...,
            codebook=codebook, n=n, k=k, pitch=pitch_for(n),
        )
        for writes in (0, 1)
    )  # fmt: skip
    new_maxima = allocator(gpu.index, torch.int32, parts, k)

    def launch(packed: int, scales: bytes, codes: int, column_scales: Tensor) -> None:
        maxima = new_maxima(column_scales)
        for each in measure, write:
            each(packed, scales, codes, column_scales.data_ptr(), maxima.data_ptr())

    return launch
