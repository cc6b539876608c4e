"""Tensors in unified memory, which the driver moves to the host when the GPU runs short."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..backends.cuda.runtime import paging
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
    device = torch.device(device)
    if not paging.can_page(device):
        raise RuntimeError(f"Paged memory needs an NVIDIA GPU and a CUDA build of torch; on {device}, use torch.empty")
    element_count("shape", shape)
    tensor = paging.allocate(shape, dtype, torch.cuda.current_device() if device.index is None else device.index)
    GlobalPageManager.get_instance()._tensors[id(tensor)] = tensor
    return tensor


def prefetch_tensor(A: Tensor, to_cpu: bool = False) -> None:
    """Start moving a paged tensor to its GPU, or to the host."""
    if not paging.is_paged(A):
        raise ValueError("Only a paged tensor can be prefetched; make it with get_paged")
    paging.prefetch([A], A.get_device(), to_cpu)
