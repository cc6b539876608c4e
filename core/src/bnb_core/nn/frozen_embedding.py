"""What the quantized embeddings share."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.types import Device

from .._torch.versions import compiled_if_possible
from .moves import dtype_after
from .params4 import plain_tensors
from .quantized_module import QuantizedModule

E = TypeVar("E", bound="FrozenEmbedding")


class FrozenEmbedding(QuantizedModule, nn.Embedding):
    """A table that is quantized by its first move to a device. Rows come back in `dtype`, which follows casts."""

    def __init__(self, num_embeddings: int, embedding_dim: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype

    def _decode(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        """These rows of the table, or None if it is not quantized yet."""
        raise NotImplementedError

    @compiled_if_possible
    def forward(self, input: Tensor) -> Tensor:
        with plain_tensors():
            rows = self._decode(input, torch.float32 if self.dtype is torch.float64 else self.dtype)
        if rows is None:
            self._warn_unquantized(input)
            rows = nn.functional.embedding(input, self.weight)
        return rows if rows.dtype is self.dtype else rows.to(self.dtype)

    def _apply(self: E, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> E:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.dtype = dtype_after(fn, self.dtype)
        return self
