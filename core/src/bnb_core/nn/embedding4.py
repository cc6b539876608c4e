"""Embeddings with 4-bit tables."""

import torch
from torch import Tensor
from torch.types import Device

from ..ops.gather import rows_4bit
from .frozen_embedding import FrozenEmbedding
from .module4 import Module4bit
from .params4 import Params4bit


class Embedding4bit(FrozenEmbedding, Module4bit):
    """`nn.Embedding` with a frozen 4-bit table, of which a call decodes only the rows that it needs."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device, dtype)
        self.weight = Params4bit(
            self.weight.data, compress_statistics=False, quant_type=quant_type, quant_storage=quant_storage, module=self
        )
        self.quant_state, self.quant_storage = None, quant_storage

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.num_embeddings, self.embedding_dim

    def _decode(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        if (state := self._state_beside_weight()) is None:
            return None
        return rows_4bit(rows, state.weight(self.weight), dtype)


class EmbeddingFP4(Embedding4bit):
    """`Embedding4bit` with `quant_type="fp4"`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, "fp4", quant_storage, device)


class EmbeddingNF4(Embedding4bit):
    """`Embedding4bit` with `quant_type="nf4"`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, "nf4", quant_storage, device)
