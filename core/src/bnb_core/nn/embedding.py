"""Trainable embeddings that keep 32-bit state under an 8-bit optimizer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from ..optim.manager import GlobalOptimManager


class _WithFullState(nn.Embedding):
    """Rare tokens make a table's gradients too uneven for 8-bit state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ask_for_full_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._ask_for_full_state()

    def _ask_for_full_state(self) -> None:
        GlobalOptimManager.get_instance().register_module_override(self, "weight", {"optim_bits": 32})

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0


class Embedding(_WithFullState):
    """`nn.Embedding` with Xavier-uniform initialisation and 32-bit optimizer state."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, max_norm: float | None = None,
        norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False, _weight: Tensor | None = None,
        device: Device = None,
    ) -> None:  # fmt: skip
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device=device)


class StableEmbedding(_WithFullState):
    """`Embedding` followed by a LayerNorm, from "8-bit Optimizers via Block-wise Quantization" (Dettmers et al.)."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, max_norm: float | None = None,
        norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False, _weight: Tensor | None = None,
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device=device, dtype=dtype)
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        # The norm is built in the default dtype, and keeps it unless the module is cast.
        rows: Tensor = self.norm(super().forward(input).to(self.norm.weight.dtype))
        return rows.to(self.weight.dtype)
