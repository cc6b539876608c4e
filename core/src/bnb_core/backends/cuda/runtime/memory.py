"""The driver takes memory for code, stacks and paged tensors, and cannot use what torch's allocator has cached."""

from collections.abc import Callable
from typing import TypeVar

import torch

from ....plugins.cuda.driver import DriverError

OUT_OF_MEMORY = 2  # CUresult

_Result = TypeVar("_Result")


def reclaiming(call: Callable[..., _Result], *arguments: object) -> _Result:
    """Make a call of the driver. If memory is short, have torch give its cache back, and try once more."""
    try:
        return call(*arguments)
    except DriverError as error:
        # Freeing would spoil a graph capture.
        if error.status != OUT_OF_MEMORY or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
            raise
    torch.cuda.empty_cache()
    return call(*arguments)
