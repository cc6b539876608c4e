"""Reads and suspends autocast on any device, including those that have none."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

# Asking about any other device raises, and not every torch.compile can trace the function that tells which.
_KINDS = frozenset(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "hpu", "mps", "mtia", "xla", "xpu")))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply `tensor`, or None while it is off."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # the first is several times quicker
    return torch.get_autocast_dtype(kind) if kind in _KINDS and torch.is_autocast_enabled(kind) else None


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if autocast_dtype(tensor) is None else torch.autocast(tensor.device.type, enabled=False)


@contextmanager
def without_cached_casts() -> Iterator[None]:
    """Autocast frees its copies of weights when it ends, so a graph must make its own."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
