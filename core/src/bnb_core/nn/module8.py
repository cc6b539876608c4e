"""Makes a module with an int8 weight move, save, load and copy like any other."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._torch.dispatch import check_not_stacked
from .._torch.sharding import is_sharded
from ..functional.int8_state import MatmulLtState
from .inference import make_ordinary, ordinary, outside_inference
from .int8_params import Int8Params, apply_to_module, hold_codes, restore_class
from .moves import keeping_values
from .quantized_module import QuantizedModule
from .saved8 import ABSENT, check_layout, fit_checkpoint

M = TypeVar("M", bound="Module8bit")


class Module8bit(QuantizedModule):
    """The base of modules whose `weight` is an `Int8Params`."""

    # Its `SCB` outlives the weight's replacement by a plain or a sharded tensor.
    state: MatmulLtState

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP is replacing the weight: keep its scales, and let go of the whole codes.
        if name == "weight" and is_sharded(value):
            self.state.CB, self.state.SCB = None, self._scales(self.weight)
        super().__setattr__(name, value)

    # torch.distributed.checkpoint reaches every key of a state_dict by getattr.
    @property
    def SCB(self) -> Tensor:
        if (scales := self._scales(self.weight)) is None:
            raise AttributeError("SCB")
        return scales

    @property
    def weight_format(self) -> Tensor:
        return torch.tensor(0, dtype=torch.uint8, device="cpu")

    def _scales(self, weight: Tensor) -> Tensor | None:
        """The scales of an int8 weight. Other libraries put them in either place."""
        scales: Tensor | None = getattr(weight, "SCB", None)
        if scales is not None:
            return scales
        check_not_stacked(weight)
        return self.state.SCB

    def _scales_beside(self, weight: Tensor) -> Tensor | None:
        """Those to compute with. Offloading libraries move `weight.data` and know nothing of the scales."""
        scales = self._scales(weight)
        if scales is not None and scales.device != weight.device and not scales.is_meta:
            return scales.to(weight.device)
        return scales

    def _own_weight(self) -> Tensor:
        """The weight, with its class and its scales given back if it has lost them.

        A floating-point parameter that never had them may be another module's, such as a tied embedding's.
        """
        weight = self.weight
        if weight.dtype is torch.int8 or "has_fp16_weights" in vars(weight):
            restore_class(weight, self.state.has_fp16_weights)
        if isinstance(weight, Int8Params) and weight.dtype is torch.int8:
            weight.SCB = self._scales(weight)
        return weight

    def _sync_with_weight(self) -> None:
        weight, state = self._own_weight(), self.state
        state.CB, state.SCB = (weight, self._scales(weight)) if weight.dtype is torch.int8 else (None, None)

    @outside_inference()
    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        make_ordinary(*self.modules())
        if isinstance(self._own_weight(), Int8Params):
            apply_to_module(self, fn, recurse)
        else:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            if self.state.SCB is not None:
                self.state.SCB = keeping_values(fn, self.state.SCB)
        self._sync_with_weight()
        self.state.idx = None  # it would stay on the old device
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "state" not in state:  # an older pickle of an embedding
            self.state = new_state(has_fp16_weights=False)
        if self._own_weight().dtype is torch.int8:
            self._sync_with_weight()

    def _saved_beside(self, name: str) -> dict[str, Tensor]:
        scales = self._scales(self.weight) if self.weight.dtype is torch.int8 else None
        return {} if scales is None else {"SCB": scales, "weight_format": self.weight_format}

    def _load_weight(self, name: str, saved: dict[str, Any], assign: bool) -> list[str]:
        """The codes and the scales may come in separate calls, from different files."""
        check_layout(saved.pop("weight_format", 0))
        weight = self._own_weight()
        assign = assign or weight.is_meta
        found = saved.pop(name, ABSENT), saved.pop("SCB", None)
        data, scales = fit_checkpoint(*found, weight, self.state.has_fp16_weights)
        if data is not None and data.is_floating_point() and not isinstance(weight, Int8Params):
            saved[name] = data
        elif data is not None:
            self._take_data(data.detach(), assign)
        if scales is not None:
            self._take_scales(scales, assign)
        lacks_scales = scales is None and self.weight.dtype is torch.int8
        return [name] * (data is None) + ["SCB"] * lacks_scales

    def _take_data(self, data: Tensor, assign: bool) -> None:
        weight = self.weight
        if not assign and weight.is_floating_point() == data.is_floating_point():
            ordinary(weight.detach()).copy_(data)
        elif is_sharded(weight) and weight.is_floating_point():
            raise ValueError("it is int8, but the module was sharded before it was quantized; quantize it first")
        elif is_sharded(data):
            self.weight = nn.Parameter(data, requires_grad=False)
        elif isinstance(weight, Int8Params) and not assign:
            hold_codes(weight, data.to(weight.device, copy=True), weight.SCB)
        else:
            data = data if assign else data.to(weight.device, copy=True)
            kind = type(weight) if isinstance(weight, Int8Params) else Int8Params
            self.weight = kind(data, weight.requires_grad, self.state.has_fp16_weights, SCB=self._scales(weight))

    def _take_scales(self, scales: Tensor, assign: bool) -> None:
        weight, kept = self.weight, self._scales(self.weight)
        if not assign and kept is not None and (kept.device, kept.dtype) == (weight.device, scales.dtype):
            ordinary(kept).copy_(scales)  # in place like the codes, so that a captured graph sees both
            return
        self.state.SCB = scales if weight.is_meta else scales.to(weight.device, copy=not assign)
        if isinstance(weight, Int8Params):
            weight.SCB = self.state.SCB


def new_state(has_fp16_weights: bool, threshold: float = 0.0) -> MatmulLtState:
    state = MatmulLtState()
    state.has_fp16_weights, state.threshold = has_fp16_weights, threshold
    return state
