"""4-bit layers of which each process holds a share."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..._torch.autocast import autocast_dtype
from ...formats.weight4 import Weight4
from ...functional.quant_state import QuantState
from ...nn.experts4 import Experts4bit, GroupedLinear4bit, LowRank
from ...nn.linear4 import Linear4bit
from ...nn.module4 import Module4bit
from ...nn.params4 import Params4bit
from ...nn.saved4 import pop_state, saved_state
from ...ops.matmul4 import matmul4
from .share import Share


def share_of(weight: Any, share: Share) -> Params4bit:
    """A copy of this rank's part of a quantized `Params4bit`."""
    whole = weight.quant_state
    part = share.cut(whole.weight(weight.detach()))
    layout = torch.Size(part.shape), whole.code.clone(), whole.blocksize, whole.quant_type, whole.dtype
    return Params4bit.from_packed(part.packed, QuantState(part.scales.absmax, *layout))


class _Parallel(Module4bit):
    """Holds this rank's part of `weight`, and the whole bias. Its `state_dict` shows the whole weight in `DTensor`s."""

    share: Share

    def _part(self) -> tuple[Weight4, QuantState]:
        state = self._state_beside_weight()
        assert state is not None
        return state.weight(self.weight.detach()), state

    def _saved_beside(self, name: str) -> dict[str, Tensor]:
        part, state = self._part()
        whole = copy.copy(state)
        whole.shape, whole.absmax = self.share.whole_shape(part.shape), self.share.spread(state.absmax, part.shape)
        return saved_state(name, self.weight, whole)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        part, _ = self._part()
        destination[f"{prefix}weight"] = self.share.spread(part.packed, part.shape)

    def _load_weight(self, name: str, saved: dict[str, Any], assign: bool) -> list[str]:
        """Takes its like, or a whole quantized weight."""
        statistics = pop_state(name, saved)
        if name not in saved:
            return [name, *(key for key in self._saved_beside(name) if key not in statistics)]
        data, statistics = whole(saved.pop(name)), {key: whole(each) for key, each in statistics.items()}
        weight = Params4bit.from_prequantized(data, statistics, device=self.weight.device)
        shape, blocksize = self.share.whole_shape(self._part()[0].shape), weight.blocksize
        assert weight.quant_state is not None
        if weight.quant_state.shape != shape:
            raise ValueError(
                f"its shape is {tuple(weight.quant_state.shape or ())}, but the module's is {tuple(shape)}"
            )
        self.share.check("the weight", shape, blocksize)
        self._adopt(share_of(weight, self.share))
        return []


def whole(tensor: Tensor) -> Tensor:
    """Codes or scales from the `state_dict` of a parallel layer, as one process would hold them. All ranks call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.full_tensor().reshape((-1, 1) if tensor.dtype is torch.uint8 else (-1,))


class ParallelLinear4bit(_Parallel, Linear4bit):
    """`in_features` and `out_features` are those of the whole layer."""

    def __init__(self, weight: Params4bit, share: Share, bias: Any, compute_dtype: torch.dtype | None) -> None:
        """`weight` is the result of `share_of`."""
        assert weight.quant_state is not None
        rows, columns = share.whole_shape(weight.quant_state.four_bit_layout()[0])
        super().__init__(columns, rows, False, compute_dtype, False, weight.quant_type, device="meta")
        self.share, self.compute_type_is_set = share, True
        self.weight, self.bias, weight.module = weight, bias, self

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.compute_dtype or x.dtype
        if dtype is torch.float32:
            dtype = autocast_dtype(x) or dtype
        return self.share.linear(
            x, lambda part: matmul4(part.to(dtype), self._part()[0], int8=self.int8).to(x.dtype), self.bias
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {('rows', 'columns')[self.share.dim]} over {self.share.mesh.size()} ranks"


class ParallelAdapter(nn.Linear):
    """A small trainable layer beside a parallel one. Every rank holds it whole, and multiplies by its own part."""

    def __init__(self, layer: nn.Linear, share: Share) -> None:
        super().__init__(layer.in_features, layer.out_features, False, device="meta")
        self.weight, self.bias, self.share = layer.weight, layer.bias, share

    def forward(self, x: Tensor) -> Tensor:
        weight = self.share.take(self.weight, self.share.dim)
        return self.share.linear(x, lambda part: nn.functional.linear(part, weight), self.bias)


class ParallelGroupedLinear4bit(_Parallel, GroupedLinear4bit):
    def __init__(self, weight: Params4bit, share: Share, bias: nn.Parameter | None) -> None:
        super().__init__(weight, bias)
        self.share = share

    def _biases(self, bias: Tensor) -> Tensor:
        return self.share.take(bias, 0)


class ParallelExperts4bit(Experts4bit):
    """Each rank holds some of the experts, sees every token, and adds in what its experts make of theirs."""

    def __init__(self, up: ParallelGroupedLinear4bit, *rest: Any) -> None:
        super().__init__(up, *rest)
        self.share = up.share
        self.num_experts = up.num_experts * up.share.mesh.size()

    def _mix(self, x: Tensor, experts: Tensor, order: Tensor, weights: Tensor, updates: Sequence[LowRank]) -> Tensor:
        share = self.share
        (bounds,) = share.ranges(self.num_experts)
        first, end = torch.searchsorted(experts, experts.new_tensor(bounds)).tolist()
        updates = [each._replace(a=share.take(each.a, 0), b=share.take(each.b, 0)) for each in updates]
        mine = experts[first:end] - bounds[0], order[first:end]
        return share.total(super()._mix(share.enter(x), *mine, share.enter(weights), updates))
