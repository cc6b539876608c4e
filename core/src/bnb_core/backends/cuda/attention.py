"""Launches one token's attention over a cache."""

import math

import torch
from torch import Tensor

from ...formats.sizes import ceil_div
from ...plugins.cuda.table.decoding import ATTENTION, ATTENTION_WARPS, HEAD_WIDTHS
from .runtime.gpu import TYPE_NAMES, Gpu
from .runtime.launcher import address, allocator

_TURN = 16 * ATTENTION_WARPS  # places that a CTA takes at once
# Up to this many turns are quicker than a second launch.
_FEW_TURNS = 2
_MOST_SPLITS = 32


def serves(gpu: Gpu, *tensors: Tensor) -> bool:
    """For the query, the new key and value, and the cache's keys and values."""
    *_, places, width = tensors[-1].shape
    fits = tensors[0].dtype is not torch.float32 and width in HEAD_WIDTHS and places * width < 1 << 31
    return fits and ATTENTION in gpu.families and all(x.shape[3] == width and not x.data_ptr() % 16 for x in tensors)


def attend(
    gpu: Gpu, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, place: Tensor, mask: Tensor,
    scale: float,
) -> Tensor:  # fmt: skip
    batch, heads, places, width = keys.shape
    group, variant = query.shape[1] // heads, f"{TYPE_NAMES[query.dtype]}_{width}"
    sequences, row_tiles, turns = batch * heads, ceil_div(group, 8), ceil_div(places, _TURN)
    # Enough CTAs for every multiprocessor. A long cache is split a little more, so that the last wave is short.
    wanted = max(gpu.multiprocessors // (sequences * row_tiles), min(turns // 8, 4), 1)
    splits = 1 if turns <= _FEW_TURNS else min(turns, wanted, _MOST_SPLITS)
    out = allocator(gpu.index, query.dtype, *query.shape)(query)
    partials = allocator(gpu.index, torch.float32, splits, sequences * group, width + 4)(query) if splits > 1 else None
    gpu.kernel(f"attend_{variant}").bind(
        (sequences, row_tiles, splits),
        32 * ATTENTION_WARPS,
        4 * ATTENTION_WARPS * min(group, 8) * (width + 4),
        gpu.has_dependent_launch,
        query=query.data_ptr(),
        key=key.data_ptr(),
        value=value.data_ptr(),
        keys=keys.data_ptr(),
        values=values.data_ptr(),
        place=place.data_ptr(),
        mask=mask.data_ptr(),
        out=out.data_ptr(),
        partials=address(partials),
        mask_pitch=places if len(mask) > 1 else 0,
        heads=heads,
        group=group,
        places=places,
        scale=scale * math.log2(math.e),
    )()
    if partials is not None:
        merge, grid = gpu.kernel(f"merge_attention_{variant}"), (sequences * group, 1, 1)
        addresses = {"partials": partials.data_ptr(), "out": out.data_ptr()}
        merge.bind(grid, width // 4, 0, gpu.has_dependent_launch, splits=splits, **addresses)()
    return out
