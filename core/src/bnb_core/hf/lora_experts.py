"""peft's layer for a LoRA adapter on a stack of 4-bit experts."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from ..models.dequantization import check_decodable, decoded
from ..models.layer_formats import format_of
from ..models.layer_search import expert_projections
from ..nn.experts4 import LowRank


def _side(experts: Any, stack: str) -> str:
    return ("up", "down")[expert_projections(experts.activations).index(stack)]


def stand_in(experts: Any, stack: str) -> Tensor:
    """What peft reads of a stack: the shape (experts, out_features, in_features) and the device. It takes no memory."""
    layer = getattr(experts, _side(experts, stack))
    shape = experts.num_experts, layer.out_features, layer.in_features
    return torch.zeros((), dtype=layer.quant_state.dtype, device=layer.weight.device).expand(shape)


class ParamWrapper(lora.ParamWrapper):
    """Has the parameters and the keys of peft's wrapper, which adds B·A to the whole stack for each call.

    This one hands the factors to the experts instead. peft recognises both by the name of the class.
    """

    def get_param(self) -> Tensor:
        return stand_in(self.get_base_layer(), self.parameter_name)

    def update(self, adapter: str) -> LowRank:
        a: Any = self.lora_A[adapter].weight
        b: Any = self.lora_B[adapter].weight
        a, b = a.unflatten(0, (self.num_experts, -1)), b.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        return LowRank(_side(self.get_base_layer(), self.parameter_name), a, b, self.scaling[adapter])

    def unmerged_updates(self, layer: Any, adapters: Sequence[str]) -> Iterator[LowRank]:
        """What `adapters` add to one side of the experts. Each side has a wrapper, one inside the other."""
        if getattr(experts := self.get_base_layer(), _side(experts, self.parameter_name)) is layer:
            yield from (self.update(name) for name in adapters if name in self.lora_A.keys() - self.merged_adapters)
        if isinstance(self.base_layer, ParamWrapper):
            yield from self.base_layer.unmerged_updates(layer, adapters)

    def forward(self, x: Tensor, *args: Any, updates: tuple[LowRank, ...] = (), **kwargs: Any) -> Any:
        self._check_forward_args(x, *args, **kwargs)  # type: ignore[no-untyped-call]
        if self.disable_adapters and self.merged:
            self.unmerge()
        if not (self.disable_adapters or self.merged):
            updates = (*updates, *(self.update(name) for name in self.active_adapters if name in self.lora_A))
        return self.base_layer(x, *args, updates=updates, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            if name in self.lora_A:
                warnings.warn(
                    "Rounding experts to 4 bits loses much of an adapter; use bnb_core.hf.merge", stacklevel=2
                )
                self._round_in(name, 1, safe_merge)
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        while self.merged_adapters:
            self._round_in(self.merged_adapters.pop(), -1, False)

    @torch.no_grad()
    def _round_in(self, adapter: str, sign: int, safe: bool) -> None:
        update = self.update(adapter)
        layer = getattr(self.get_base_layer(), update.side)
        check_decodable(layer)
        weight = decoded(layer, torch.float32).baddbmm_(update.b.float(), update.a.float(), alpha=sign * update.scale)
        if safe and not weight.isfinite().all():
            raise ValueError(f"The adapter {adapter!r} is not finite, so it was not merged into these experts")
        layer._adopt(format_of(layer).parameter(weight.to(layer.quant_state.dtype)))
