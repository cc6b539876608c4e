"""Where an optimizer's state tensors live."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends import backend_for
from ..formats.optimizer_step import BOOK_KEYS
from ..functional.paging import get_paged

_PAGED_KEYS = ("state1", "state2")
# Smaller parameters are not worth a page.
_MIN_PAGED_SIZE = 100_000


def is_paged(value: object) -> bool:
    return getattr(value, "is_paged", False)


class Storage:
    """Allocates one optimizer's state beside its parameters, or in unified memory."""

    def __init__(self, paged: bool) -> None:
        self._paged = paged
        self._warned = False
        self._books: dict[tuple[torch.device, tuple[float, ...]], Tensor] = {}

    def _pages(self, param: Tensor, key: str) -> bool:
        pages = self._paged and backend_for(param).can_page
        if self._paged and not pages and not self._warned:
            self._warned = True
            warnings.warn(
                f"Paged optimizers need an NVIDIA GPU, so state on {param.device} is allocated normally", stacklevel=2
            )
        return pages and key in _PAGED_KEYS and param.numel() >= _MIN_PAGED_SIZE

    def empty(self, param: Tensor, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if backend_for(param).is_capturing(param.device):  # every replay would start that state afresh
            raise RuntimeError("A graph cannot create optimizer state; call step() once before capturing it")
        if self._pages(param, key):
            return get_paged(*shape, dtype=dtype, device=param.device)
        return torch.empty(shape, dtype=dtype, device=param.device)

    def copy(self, param: Tensor, key: str, tensor: Tensor) -> Tensor:
        """A contiguous copy where it belongs. Equal codebooks become one, which saves 2 kB a parameter."""
        if key not in BOOK_KEYS:
            return self.empty(param, key, tensor.shape, tensor.dtype).copy_(tensor.detach())
        content = param.device, tuple(tensor.tolist())
        # A trainer may have moved that one by assigning to its `data`.
        if content not in self._books or self._books[content].device != param.device:
            self._books[content] = tensor.detach().to(param.device, copy=True)
        return self._books[content]

    def holds(self, param: Tensor, key: str, tensor: Tensor) -> bool:
        """Whether `tensor` already is where it belongs."""
        return tensor.device == param.device and (is_paged(tensor) or not self._pages(param, key))
