"""Makes a module with a 4-bit weight move, save, load and copy like any other."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..functional.quant_state import QuantState
from .params4 import Params4bit

M = TypeVar("M", bound="Module4bit")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _keeping_bits(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply one of `nn.Module`'s conversions, except for any change of dtype."""
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    result = function(bits)
    # Only `Module.type` casts integers.
    return (result if result.dtype is bits.dtype else bits.to(result.device)).view(tensor.dtype)


def fix_4bit_weight_quant_state_from_module(module: nn.Module) -> None:
    """Restore a weight that lost its class or its state, as under FSDP, from `module.quant_state`."""
    weight, state = module.weight, getattr(module, "quant_state", None)
    if not isinstance(weight, Tensor) or state is None or getattr(weight, "quant_state", None) is not None:
        return
    if isinstance(weight, Params4bit):
        weight.quant_state, weight.bnb_quantized = state, True
    else:
        module.weight = Params4bit.from_packed(weight, state, module=module)


class Module4bit(nn.Module):
    """The base of modules whose `weight` is a `Params4bit`."""

    weight: Tensor
    # A second reference to the weight's state, which outlives the replacement of the weight by a plain tensor.
    quant_state: QuantState | None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the weight before it is packed."""
        raise NotImplementedError

    def _is_dense(self, weight: Tensor) -> bool:
        return weight.is_floating_point() and weight.shape == self.weight_shape

    def _weight_state(self) -> QuantState | None:
        """The state that decodes the weight, or None if the weight is not packed."""
        weight = self.weight
        return None if self._is_dense(weight) else getattr(weight, "quant_state", None) or self.quant_state

    def _state_beside_weight(self) -> QuantState | None:
        """The state to compute with, or None while the weight is not quantized yet."""
        weight, state = self.weight, self._weight_state()
        if state is None and not self._is_dense(weight):
            raise ValueError(
                "The weight is packed but has no quantization state; load the checkpoint's weight.* keys with it"
            )
        # Offloading libraries move `weight.data` and know nothing of the state.
        if state is not None and state.absmax.device != weight.device and not weight.is_meta:
            state.to(weight.device)
        return state

    def _adopt(self, weight: Params4bit) -> None:
        """Take on a weight's data and attributes, in the same parameter where torch allows, so that ties hold."""
        weight.module = self
        self.quant_state = weight.quant_state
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

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        converted = self._convert_weight(fn)
        weight = self._parameters.get("weight")
        if converted:
            self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            if converted:
                self._parameters["weight"] = weight
        return self

    @torch.no_grad()
    def _convert_weight(self, fn: Callable[[Tensor], Tensor]) -> bool:
        """Apply a conversion to the weight, unless it is of a kind that torch or a sharding library must handle."""
        weight = self._parameters.get("weight")
        if weight is None or not (type(weight) is nn.Parameter or isinstance(weight, Params4bit)):
            return False
        if (state := self._weight_state()) is not None:
            data = _keeping_bits(fn, weight)
            state.replace_tensors(lambda tensor: _keeping_bits(fn, tensor))
            self._adopt(Params4bit.from_packed(data, state))
        elif isinstance(weight, Params4bit):
            result = fn(weight)
            self._adopt(result if isinstance(result, Params4bit) else weight.with_data(result))
        return isinstance(self.weight, Params4bit)

    def _statistics(self, prefix: str) -> dict[str, Tensor]:
        state = self._weight_state()
        saved = {} if state is None else state.as_dict(packed=True)
        return {f"{prefix}weight.{name}": tensor for name, tensor in saved.items()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._statistics(prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + "weight"
        data = state_dict.get(key)
        statistics = {name: value for name, value in state_dict.items() if name.startswith(key + ".")}
        others = {name: value for name, value in state_dict.items() if name not in statistics}
        # A meta module has nowhere to copy to, so it takes the saved tensors themselves.
        assign = self.weight.is_meta or local_metadata.get("assign_to_params_buffers", False)
        local_metadata = {**local_metadata, "assign_to_params_buffers": assign}
        if data is None:
            missing_keys += [name for name in self._statistics(prefix) if name not in statistics]
        elif statistics or self._weight_state() is not None or not data.is_floating_point():
            try:
                self._load_weight(data, statistics, assign)
            except ValueError as error:
                error_msgs.append(f"While loading {key}: {error}")
                return
            del others[key]
        elif assign and isinstance(self.weight, Params4bit):
            others[key] = self.weight.with_data(data)
        missing: list[str] = []
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [name for name in missing if name not in state_dict]

    def _load_weight(self, data: Tensor, statistics: dict[str, Any], assign: bool) -> None:
        """Load packed data with its statistics, or floating-point data into a packed weight."""
        device = data.device if assign else self.weight.device
        current = self._weight_state()
        if not statistics and current is not None and self._is_dense(data):
            loaded = Params4bit.from_packed(self.weight, current).with_data(data)
            loaded.bnb_quantized = False
            loaded = loaded.to(device)
        else:
            loaded = Params4bit.from_prequantized(data, statistics, device=device)
        state = loaded.quant_state
        if state is not None and state.shape != self.weight_shape:
            raise ValueError(f"its shape is {state.shape}, but the module's is {self.weight_shape}")
        if assign:
            self._adopt(loaded)
        elif not (current is not None and state is not None and _copy_in_place(self.weight, current, loaded, state)):
            self._adopt(copy.deepcopy(loaded))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        weight = self._parameters.get("weight")
        # Weights pickled by bitsandbytes come back as plain parameters that have the attributes.
        if type(weight) is nn.Parameter and "bnb_quantized" in vars(weight):
            weight.__class__ = Params4bit
        if isinstance(weight, Params4bit) and getattr(weight, "module", None) is None:
            weight.module = self


def _copy_in_place(weight: Tensor, state: QuantState, new_weight: Tensor, new_state: QuantState) -> bool:
    """Overwrite a weight with one of the same format, which keeps captured graphs valid. Returns whether it did."""
    old, new = state.scales(), new_state.scales()
    formats = [
        (data.dtype, data.shape, data.device, scales.absmax.device, kind.quant_type, kind.dtype, scales.blocksize)
        for data, kind, scales in ((weight, state, old), (new_weight, new_state, new))
    ]
    if formats[0] != formats[1] or (state.nested, old.group) != (new_state.nested, new.group):
        return False
    # Books are shared between states, so they are never written.
    books = (state.code, new_state.code), (old.book, new.book)
    if not all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in books):
        return False
    with torch.no_grad():
        for target, source in zip(
            (weight, old.absmax, old.codes, old.offset), (new_weight, new.absmax, new.codes, new.offset), strict=True
        ):
            if target is not None and source is not None:
                target.copy_(source.reshape(target.shape))
    return True
