"""Steers torch's choice of a kernel for attention."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def avoiding_cudnn(applies: bool = True) -> Iterator[None]:
    """cuDNN's attention is the fastest on Hopper, but plans for each new length: 45 ms, or 0.2 s with a backward."""
    cuda = torch.backends.cuda
    applies = applies and cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    if applies:
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if applies:
            cuda.enable_cudnn_sdp(True)
