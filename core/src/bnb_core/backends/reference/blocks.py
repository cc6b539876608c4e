"""What both block formats share: strips that bound temporaries, and the arithmetic of scales."""

import torch
from torch import Tensor


def strip_length(like: Tensor) -> int:
    """How many elements to work on at once: a multiple of every block size.

    A CPU wants its temporaries in cache; other devices want few launches.
    """
    return 1 << 20 if like.is_cpu else 1 << 24


def strips(like: Tensor, count: int) -> list[tuple[int, int]]:
    """The start and stop of each strip of `count` elements."""
    length = strip_length(like)
    return [(start, min(start + length, count)) for start in range(0, count, length)]


def part(vector: Tensor, start: int, stop: int) -> Tensor:
    """`vector[start:stop]`. Most tensors are a single strip, and even a slice takes microseconds."""
    return vector[start:stop] if start or stop < vector.numel() else vector


def _as_blocks(values: Tensor, blocksize: int) -> Tensor:
    """A vector with one block to a row. A short last block is padded with zeros, which copies."""
    if missing := -values.numel() % blocksize:
        values = torch.nn.functional.pad(values, (0, missing))
    return values.view(-1, blocksize)


def normalize(values: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    """A float32 vector mapped into [-1, 1] block by block, padded to whole blocks, and each block's absmax.

    This rounds exactly as `Normalizer` in nearest.cuh does.
    """
    blocks = _as_blocks(values, blocksize)
    absmax = blocks.abs().amax(dim=1, keepdim=True)
    # The reciprocal of a subnormal can overflow. Adding zero turns -0 into +0.
    lift = torch.ones_like(absmax).masked_fill_(absmax < 2.0**-126, 2.0**64)
    normalized = (blocks + 0.0).mul_(lift).mul_((absmax * lift).reciprocal())
    normalized.masked_fill_((absmax == 0) | ~absmax.isfinite(), 0.0)
    return normalized.view(-1), absmax.view(-1)


def rescale(values: Tensor, scales: Tensor, blocksize: int) -> Tensor:
    """Multiply each block of a float32 vector by its scale, in place."""
    whole, rest = divmod(values.numel(), blocksize)
    part(values, 0, whole * blocksize).view(whole, blocksize).mul_(part(scales, 0, whole).unsqueeze(1))
    if rest:
        values[-rest:].mul_(scales[whole])
    return values
