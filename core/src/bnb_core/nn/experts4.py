"""Mixtures of experts with 4-bit weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from .._torch.autocast import autocast_dtype
from .._torch.grouped import ALIGNMENT, grouped_mm
from .._torch.versions import compiled_if_possible
from ..functional.grouped import grouped_matmul_4bit
from ..ops.checks import check_memory
from ..ops.library import needs_dispatcher
from .module4 import Module4bit
from .moves import follow
from .params4 import Params4bit, plain_tensors


class GroupedLinear4bit(Module4bit):
    """A stack of frozen linear layers, with a weight of shape (experts, out_features, in_features).

    The weight is quantized when the layer is first moved to a device. `bias` is (experts, out_features).
    """

    def __init__(self, weight: Params4bit, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        state = weight.quant_state
        self.num_experts, self.out_features, self.in_features = state.four_bit_layout()[0] if state else weight.shape
        self.weight, self.quant_state, weight.module = weight, state, self
        self.quant_storage = weight.quant_storage
        self.bias: Tensor | None
        self.register_parameter("bias", bias)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.num_experts, self.out_features, self.in_features

    @compiled_if_possible
    def forward(self, x: Tensor, experts: Tensor, starts: Tensor) -> Tensor:
        """Row i of `x` goes through layer `experts[i]`. These ascend, and `starts` is as for `grouped_matmul_4bit`."""
        with plain_tensors():
            weight = self.weight
            if (state := getattr(weight, "quant_state", None)) is not None:
                follow(state, weight)
            elif (state := self._state_beside_weight()) is None:
                raise ValueError("These experts are not quantized yet; call .to(device) on them, or load a checkpoint")
            y = grouped_matmul_4bit(x, weight, state, starts)
        if (bias := self.bias) is None:
            return y
        if not needs_dispatcher(bias):
            check_memory("The bias", bias)
        return y + self._biases(bias).index_select(0, experts).to(y.dtype)

    def _biases(self, bias: Tensor) -> Tensor:
        """Those of the experts that this layer holds."""
        return bias

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.in_features} -> {self.out_features}), bias={self.bias is not None}"


class LowRank(NamedTuple):
    """Adds `scale`·b[e]·a[e] to the weight of each expert e, on one `side` of `Experts4bit`: "up" or "down"."""

    side: str
    a: Tensor  # (experts, rank, in_features)
    b: Tensor  # (experts, out_features, rank)
    scale: float

    def product(self, x: Tensor, ends: Tensor) -> Tensor:
        """What this adds to the result for rows that are sorted by expert."""
        a, b = (each.to(x.dtype, memory_format=torch.contiguous_format) for each in (self.a, self.b))
        if padding := -a.shape[1] % ALIGNMENT:
            a, b = nn.functional.pad(a, (0, 0, 0, padding)), nn.functional.pad(b, (0, padding))
        return grouped_mm(grouped_mm(x, a.contiguous().mT, ends) * self.scale, b.contiguous().mT, ends)


class _Activations(Protocol):
    """What transformers' expert modules offer to its own implementations of them."""

    has_gate: bool

    def act_fn(self, x: Tensor) -> Tensor: ...
    def _apply_gate(self, x: Tensor) -> Tensor: ...
    def _apply_post_expert_norm(self, x: Tensor, experts: Tensor) -> Tensor: ...


class Experts4bit(nn.Module):
    """Stands in for the fused experts of a transformers model. `bnb_core.quantize` makes these.

    `activations` is the module that it replaces, without its projections: it knows the model's gating.
    """

    def __init__(
        self, up: GroupedLinear4bit, down: GroupedLinear4bit, activations: nn.Module, compute_dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.up, self.down, self.activations = up, down, activations
        self.num_experts = up.num_experts
        self.compute_dtype = compute_dtype

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Sequence[LowRank] = ()
    ) -> Tensor:
        """For each token of (tokens, hidden), the sum of its (tokens, top_k) experts' results times their weights."""
        tokens, top_k = hidden_states.shape[0], top_k_index.shape[-1]
        if top_k_index.shape != (tokens, top_k) or top_k_weights.shape != (tokens, top_k):
            raise ValueError(
                f"For {tokens} tokens, top_k_index and top_k_weights must both be (tokens, top_k), "
                f"but they are {tuple(top_k_index.shape)} and {tuple(top_k_weights.shape)}"
            )
        experts, order = top_k_index.flatten().sort(stable=True)
        dtype = self.compute_dtype or hidden_states.dtype
        if dtype is torch.float32:
            dtype = autocast_dtype(hidden_states) or dtype
        return self._mix(hidden_states.to(dtype), experts, order, top_k_weights, updates).to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # peft cannot find 4-bit stacks by itself, and would go on without their adapters.
        if any(key.startswith(f"{prefix}lora_") for key in state_dict):
            raise ValueError(f"This adapter is also for {prefix[:-1]}; load it with bnb_core.hf.load_peft_model")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _mix(self, x: Tensor, experts: Tensor, order: Tensor, weights: Tensor, updates: Sequence[LowRank]) -> Tensor:
        """Choice `order[i]`, of all the tokens' flattened choices, is `experts[i]`. Choices left out add nothing."""
        layers: dict[str, Any] = self._modules  # ten times quicker than `Module.__getattr__`
        (tokens, top_k), dtype, held = weights.shape, x.dtype, layers["up"].num_experts
        # Only updates need the last expert's end, and cutting it off takes the host as long as a launch.
        later_experts = torch.arange(1, held + (1 if updates else 0), dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, later_experts, out_int32=True)
        starts = ends[:-1] if updates else ends

        def project(side: str, x: Tensor) -> Tensor:
            y: Tensor = layers[side](x, experts, starts)
            for update in updates:
                y = y + update.product(x, ends) if update.side == side else y
            return y

        activations = cast(_Activations, self.activations)
        x = project("up", x.index_select(0, order // top_k))
        x = activations._apply_gate(x) if activations.has_gate else activations.act_fn(x)
        x = project("down", x if x.dtype is dtype else x.to(dtype))
        if getattr(activations, "has_post_expert_norm", False):
            x = activations._apply_post_expert_norm(x, experts)
        # Unsorting and then summing needs no atomic additions, so results repeat bit for bit.
        unsorted = torch.empty_like(x) if held == self.num_experts else x.new_zeros(tokens * top_k, x.shape[1])
        return (unsorted.index_copy_(0, order, x).view(tokens, top_k, x.shape[1]) * weights.unsqueeze(2)).sum(1)
