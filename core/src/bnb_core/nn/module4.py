"""Makes a module with a 4-bit weight move, save, load and copy like any other."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._torch.dispatch import check_not_stacked
from .._torch.sharding import check_gathers_intact, is_sharded
from ..functional.quant_state import QuantState
from .inference import make_ordinary, ordinary, outside_inference
from .moves import convert_state, follow, keeping_bits
from .params4 import Params4bit
from .quantized_module import QuantizedModule
from .saved4 import load_packed, pop_state, saved_state

M = TypeVar("M", bound="Module4bit")


def fix_4bit_weight_quant_state_from_module(module: nn.Module) -> None:
    """Restore a weight that lost its class or its state, as under FSDP, from `module.quant_state`."""
    weight, state = module.weight, getattr(module, "quant_state", None)
    if not isinstance(weight, Tensor) or state is None or getattr(weight, "quant_state", None) is not None:
        return
    if isinstance(weight, Params4bit):
        weight.quant_state, weight.bnb_quantized = state, True
    else:
        module.weight = Params4bit.from_packed(weight, state, module=module)


class Module4bit(QuantizedModule):
    """The base of modules whose `weight` is a `Params4bit`."""

    # The weight's state and packed dtype, which outlive its replacement by a plain or a sharded tensor.
    quant_state: QuantState | None
    quant_storage: torch.dtype

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the weight before it is packed."""
        raise NotImplementedError

    def _is_dense(self, weight: Tensor) -> bool:
        return weight.is_floating_point() and weight.shape == self.weight_shape

    def _weight_state(self) -> QuantState | None:
        """The state that decodes the weight, or None if the weight is not packed."""
        weight = self.weight
        if self._is_dense(weight):
            return None
        state: QuantState | None = getattr(weight, "quant_state", None)
        if state is not None or self.quant_state is None:
            return state
        check_not_stacked(weight)
        if weight.is_floating_point() and weight.dtype is not self.quant_storage:
            raise ValueError(
                f"The weight was packed as {self.quant_storage} and has been cast to {weight.dtype}, which destroys "
                f"it. If FSDP's mixed precision did that, leave its param_dtype unset, or quantize with a storage "
                f"that it does not cast: torch.uint8 for fully_shard, {weight.dtype} for FullyShardedDataParallel"
            )
        return self.quant_state

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and is_sharded(value):
            packed = self._parameters.get("weight")
            if isinstance(packed, Params4bit) and packed.quant_state is not None:
                check_gathers_intact(packed.dtype, value.device_mesh.device_type)
                self._sync_with_weight()
        super().__setattr__(name, value)
        if name == "weight":
            self._sync_with_weight()

    def _sync_with_weight(self) -> None:
        weight = self._parameters.get("weight")
        if isinstance(weight, Params4bit) and weight.quant_state is not None:
            self.quant_state, self.quant_storage = weight.quant_state, weight.dtype

    def _fqn_modifiers(self) -> dict[str, str]:
        """torch.distributed.checkpoint reaches every key by getattr. This says where to look for `weight.*`."""
        return {"weight": "_unsharded"}

    @property
    def _unsharded(self) -> SimpleNamespace:
        return SimpleNamespace(weight=Params4bit(quant_state=self._weight_state()))

    def _state_beside_weight(self) -> QuantState | None:
        """The state to compute with, or None while the weight is not quantized. A weight that lost it gets it back."""
        weight, state = self.weight, self._weight_state()
        if state is not None:
            follow(state, weight)
            if isinstance(weight, Params4bit) and weight.quant_state is None and not is_compiling():
                weight.quant_state, weight.bnb_quantized = state, True
        elif not self._is_dense(weight):
            raise ValueError(
                "The weight is packed but has no quantization state; load the checkpoint's weight.* keys with it"
            )
        return state

    def _adopt(self, weight: Params4bit) -> None:
        """Take on a weight's data and attributes, in the same parameter where torch allows, so that ties hold."""
        weight.module = self
        self.quant_state, self.quant_storage = weight.quant_state, weight.quant_storage
        current = self.weight
        if isinstance(current, Params4bit) and current is not weight:
            try:
                current.requires_grad, current.grad = False, None
                current.data = weight.data
            except RuntimeError:  # another kind of tensor, such as a meta one
                pass
            else:
                current.requires_grad = weight.requires_grad
                vars(current).update(vars(weight))
                return
        self.weight = weight

    @outside_inference()
    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        make_ordinary(*self.modules())
        weight = self._parameters.get("weight")
        state = None if weight is None else self._weight_state()
        if state is not None and is_sharded(weight):

            def convert(tensor: Tensor) -> Tensor:
                result = fn(tensor)
                return tensor.to(result.device) if tensor is weight and result.dtype is not tensor.dtype else result

            super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
            convert_state(fn, state)
            return self
        if state is not None and (type(weight) is nn.Parameter or isinstance(weight, Params4bit)):
            data = keeping_bits(fn, weight)
            convert_state(fn, state)
            self._adopt(Params4bit.from_packed(data, state))
        elif isinstance(weight, Params4bit):
            result = fn(weight)
            self._adopt(result if isinstance(result, Params4bit) else weight.with_data(result))
        else:  # not this module's to quantize
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        finally:
            self._parameters["weight"] = weight

    def _saved_beside(self, name: str) -> dict[str, Tensor]:
        state = self._weight_state()
        return {} if state is None else saved_state(name, self.weight, state)

    def _load_weight(self, name: str, saved: dict[str, Any], assign: bool) -> list[str]:
        weight, current, statistics = self.weight, self._weight_state(), pop_state(name, saved)
        if name not in saved:
            return [name, *(key for key in self._saved_beside(name) if key not in statistics)]
        if current is None and not statistics and self._is_dense(saved[name]):
            if isinstance(weight, Params4bit) and (assign or weight.is_meta):
                self.weight = weight.with_data(saved.pop(name))
            elif isinstance(weight, Params4bit) and self._is_dense(weight):
                ordinary(weight.detach()).copy_(saved.pop(name))
            return []
        packed, state = load_packed(weight, current, self.weight_shape, saved.pop(name), statistics, assign)
        if is_sharded(packed) and packed is not weight:
            self.weight = nn.Parameter(packed, requires_grad=False)
        elif packed is not weight:
            self._adopt(Params4bit.from_packed(packed, state))
        self.quant_state = state
        return []

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        weight = self._parameters.get("weight")
        # Weights pickled by bitsandbytes come back as plain parameters that have the attributes.
        if type(weight) is nn.Parameter and "bnb_quantized" in vars(weight):
            weight.__class__ = Params4bit
        if isinstance(weight, Params4bit) and getattr(weight, "module", None) is None:
            weight.module = self
        if isinstance(weight, Params4bit):
            vars(self).setdefault("quant_storage", weight.quant_storage)
