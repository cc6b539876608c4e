"""The embedding with an int8 table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from ..ops.gather import gather_int8
from .frozen_embedding import FrozenEmbedding
from .int8_params import Int8Params, apply_to_module, restore_class
from .linear8 import Linear8bitLt


class Embedding8bit(FrozenEmbedding):
    """`nn.Embedding` with a frozen int8 table that has one scale for each row."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device, dtype)
        self.weight = Int8Params(self.weight.data, requires_grad=False)

    def _decode(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        weight = self.weight
        if weight.is_floating_point():
            return None
        if (scales := getattr(weight, "SCB", None)) is None:
            raise ValueError("The table is int8, but its scales are missing; load the checkpoint's SCB too")
        # Offloading libraries move `weight.data` and know nothing of the scales.
        return gather_int8(rows, weight, scales.to(weight.device), dtype)

    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> None:
        restore_class(self.weight, has_fp16_weights=False)
        if isinstance(self.weight, Int8Params):
            apply_to_module(self, fn, recurse)
        else:
            super()._convert(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        restore_class(self.weight, has_fp16_weights=False)

    def _as_output_layer(self) -> Linear8bitLt:
        """The linear layer with this module's very tensors. The table is saved and loaded as its weight is."""
        layer = Linear8bitLt(self.embedding_dim, self.num_embeddings, False, has_fp16_weights=False, device="meta")
        for name in "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_pre_hooks":
            vars(layer)[name] = vars(self)[name]
        return layer

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._as_output_layer()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._as_output_layer()._load_from_state_dict(*args, **kwargs)
