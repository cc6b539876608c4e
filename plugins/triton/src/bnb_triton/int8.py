"""Launches LLM.int8. No operand is empty."""

import torch
from torch import Tensor

from bnb_core.formats.sizes import ceil_div
from bnb_core.formats.weight8 import OutlierList, Weight8

from .codec import EXACT
from .kernels import int8
from .launcher import Launcher

# This many products of two codes add up within int32.
MOST_COLUMNS = 2**17 - 1
_ROW_TILE = 2048


def quantize_rows(launch: Launcher, x: Tensor, threshold: float) -> tuple[Weight8, OutlierList | None]:
    """`x` may have any leading dimensions."""
    k = x.shape[-1]
    m = x.numel() // k
    codes, scales = x.new_empty((m, k), dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    flags = x.new_zeros(k, dtype=torch.uint8) if threshold else None
    words = x.new_empty(k + 1, dtype=torch.int32) if threshold else None
    launch(int8.scale_rows, (m, 1, 1), x, k, float(threshold), scales, flags, TILE=_ROW_TILE)
    launch(int8.encode_rows, (m, 1, 1), x, k, scales, flags, codes, words, TILE=_ROW_TILE, **EXACT)
    return Weight8(codes, scales), None if words is None else OutlierList(words)


def tile_for(m: int) -> tuple[int, int, int]:
    """The tokens, the rows of the weight, and the terms that a program takes at a step."""
    return (16, 64, 256) if m <= 16 else (64, 64, 256) if m <= 256 else (256, 128, 128)


def multiply(
    launch: Launcher,
    rows: tuple[Tensor, Tensor | None],
    weight: tuple[Tensor, Tensor | None],
    out: Tensor,
    bias: Tensor | None = None,
    x: Tensor | None = None,
    outliers: OutlierList | None = None,
) -> Tensor:
    """Each operand is codes and their scales. Without scales, `out` takes the integer sums."""
    m, (n, k) = rows[0].shape[0], weight[0].shape
    tokens, width, step = tile_for(m)
    apart = (None, None) if outliers is None else (x, outliers.words)
    launch(
        int8.int8_product, (ceil_div(m, tokens) * ceil_div(n, width), 1, 1), *rows, *apart, out, m, *weight, bias, n, k,
        TOKENS=tokens, ROWS=width, STEP=step, num_warps=launch.warps * (2 if tokens > 64 else 1),
        num_stages=launch.stages,
    )  # fmt: skip
    return out
