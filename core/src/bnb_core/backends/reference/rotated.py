"""Rotates rows and rounds them to int8, in plain PyTorch."""

import functools

import torch
from torch import Tensor

from ..._torch.autocast import without_autocast
from ...formats.rotation import GROUP, LEAST_SCALE_EXPONENT, LowRank, sign
from ...formats.weight8 import Weight8


@functools.cache
def _matrix(device: torch.device) -> Tensor:
    """A graph could not capture this copy from the host, so the first call on a device must not be captured."""
    signs = [[sign(source, result) for result in range(GROUP)] for source in range(GROUP)]
    return torch.tensor(signs, dtype=torch.float32, device=device).div_(GROUP**0.5)


@torch.no_grad()
def rotate_rows(x: Tensor) -> Weight8:
    """A row that is not finite gets a scale that is not, and zero codes."""
    with without_autocast(x):
        values = (x.float().reshape(-1, GROUP) @ _matrix(x.device)).view(x.shape)
    scales = values.abs().amax(1).clamp_min_(2.0**LEAST_SCALE_EXPONENT)
    return Weight8(values.mul_((127 / scales)[:, None]).nan_to_num_(0).round_().to(torch.int8), scales)


def with_terms(y: Tensor, extra: LowRank | None, total: Tensor | None) -> Tensor:
    """What `Backend.rotated_product` does after its product `y`, which this changes."""
    if extra is not None:
        y.addmm_(extra.left, extra.right.T)
    return y if total is None else total.add_(y)
