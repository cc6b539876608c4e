"""The embedding with an int8 table."""

import torch
from torch import Tensor
from torch.types import Device

from ..ops.gather import gather_int8
from .frozen_embedding import FrozenEmbedding
from .int8_params import Int8Params
from .module8 import Module8bit, new_state


class Embedding8bit(FrozenEmbedding, Module8bit):
    """`nn.Embedding` with a frozen int8 table that has one scale for each row."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device, dtype)
        self.weight = Int8Params(self.weight.data, requires_grad=False)
        self.state = new_state(has_fp16_weights=False)

    def _decode(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        weight = self.weight
        if weight.is_floating_point():
            return None
        if (scales := self._scales_beside(weight)) is None:
            raise ValueError("The table is int8, but its scales are missing; load the checkpoint's SCB too")
        return gather_int8(rows, weight, scales, dtype)
