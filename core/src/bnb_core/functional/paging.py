"""Tensors in unified memory, which the driver moves to the host when the GPU runs short."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..backends import backend_for
from ..ops.checks import element_count
from .singleton import Singleton

_FIRST_GPU = torch.device("cuda", 0)


class GlobalPageManager(Singleton):
    """Knows the tensors that `get_paged` has made, without keeping them alive."""

    def initialize(self) -> None:
        self._tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    @property
    def paged_tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def prefetch_all(self, to_cpu: bool = False) -> None:
        # The oldest are used first, so they come last and are the last to be evicted.
        for tensor in reversed(self.paged_tensors):
            prefetch_tensor(tensor, to_cpu)


def get_paged(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device | str = _FIRST_GPU) -> Tensor:
    """An uninitialised GPU tensor in unified memory, which is freed with the last view of it."""
    element_count("shape", shape)
    here = torch.empty(0, device=device if torch.cuda.is_available() else "cpu")
    tensor = backend_for(here).allocate_paged(shape, dtype, here.device)
    GlobalPageManager.get_instance()._tensors[id(tensor)] = tensor
    return tensor


def prefetch_tensor(A: Tensor, to_cpu: bool = False) -> None:
    """Start moving a paged tensor to its GPU, or to the host."""
    if not getattr(A, "is_paged", False):
        raise ValueError("Only a paged tensor can be prefetched; make it with get_paged")
    backend_for(A).prefetch([A], to_cpu)
