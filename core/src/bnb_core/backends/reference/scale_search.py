"""Chooses each block's scale, as `formats.scale_search` defines it."""

import torch
from torch import Tensor

from ...formats.scale_search import HALF_BINS, LARGEST, candidates


def search_scales(values: Tensor, absmax: Tensor, quant_type: str) -> tuple[Tensor, Tensor]:
    """From the results of `normalize`: the values in units of the best scales, and those scales."""
    ratios, inverses, errors = (
        torch.tensor(table.astype("float32"), device=values.device) for table in candidates(quant_type)
    )
    blocks = values.view(len(absmax), -1)
    bins = (blocks * HALF_BINS).round_().add_(HALF_BINS).int()
    best = torch.nn.functional.embedding_bag(bins, errors, mode="sum").argmin(1).where(absmax < LARGEST, 0)
    return blocks.mul_(inverses[best].unsqueeze(1)).view(-1), absmax * ratios[best]
