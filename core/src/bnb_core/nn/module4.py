"""Makes a module with a 4-bit weight move, save, load and copy like any other."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._torch.sharding import check_gathers_intact, in_process_group, is_sharded
from ..functional.quant_state import QuantState
from ..functional.stored_state import PACKED_KEY
from .moves import convert_state, follow, keeping_bits
from .params4 import Params4bit
from .saved4 import copy_in_place, padded_settings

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


class Module4bit(nn.Module):
    """The base of modules whose `weight` is a `Params4bit`."""

    weight: Tensor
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
        if weight.is_floating_point() and weight.dtype is not self.quant_storage:
            raise ValueError(
                f"The weight was packed as {self.quant_storage} and has been cast to {weight.dtype}, which destroys "
                f"it. If FSDP's mixed precision did that, leave its param_dtype unset, or quantize with a storage "
                f"that it does not cast: torch.uint8 for fully_shard, {weight.dtype} for FullyShardedDataParallel"
            )
        return self.quant_state

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            sharding = is_sharded(value)
            packed = self._parameters.get("weight") if sharding else value
            if isinstance(packed, Params4bit) and packed.quant_state is not None:
                if sharding:
                    check_gathers_intact(packed.dtype, value.device_mesh.device_type)
                self.quant_state, self.quant_storage = packed.quant_state, packed.dtype
        super().__setattr__(name, value)

    def _fqn_modifiers(self) -> dict[str, str]:
        """torch.distributed.checkpoint reaches every key by getattr. This says where to look for `weight.*`."""
        return {"weight": "_unsharded"}

    @property
    def _unsharded(self) -> SimpleNamespace:
        return SimpleNamespace(weight=Params4bit(quant_state=self._weight_state()))

    def _state_beside_weight(self) -> QuantState | None:
        """The state to compute with, or None while the weight is not quantized yet."""
        if (state := self._weight_state()) is None:
            self._check_dense()
        else:
            follow(state, self.weight)
        return state

    def _check_dense(self) -> None:
        """A weight that has no state must not be packed."""
        if not self._is_dense(self.weight):
            raise ValueError(
                "The weight is packed but has no quantization state; load the checkpoint's weight.* keys with it"
            )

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

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        if is_sharded(self._parameters.get("weight")) and (state := self._weight_state()) is not None:
            return self._apply_sharded(fn, recurse, state)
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

    def _apply_sharded(self: M, fn: Callable[[Tensor], Tensor], recurse: bool, state: QuantState) -> M:
        weight = self.weight

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if tensor is weight and result.dtype is not tensor.dtype else result

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        convert_state(fn, state)
        return self

    @torch.no_grad()
    def _convert_weight(self, fn: Callable[[Tensor], Tensor]) -> bool:
        """Apply a conversion to the weight, unless it is of a kind that torch or a sharding library must handle."""
        weight = self._parameters.get("weight")
        if weight is None or not (type(weight) is nn.Parameter or isinstance(weight, Params4bit)):
            return False
        if (state := self._weight_state()) is not None:
            data = keeping_bits(fn, weight)
            convert_state(fn, state)
            self._adopt(Params4bit.from_packed(data, state))
        elif isinstance(weight, Params4bit):
            result = fn(weight)
            self._adopt(result if isinstance(result, Params4bit) else weight.with_data(result))
        return isinstance(self.weight, Params4bit)

    def _statistics(self, prefix: str) -> dict[str, Tensor]:
        weight, state = self.weight, self._weight_state()
        if state is None:
            return {}
        saved = state.as_dict(packed=True)
        if in_process_group():
            key = f"{PACKED_KEY}{state.quant_type}"
            saved[key] = padded_settings(saved[key], weight.dtype)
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
        if not isinstance(data, Tensor):  # torch reports it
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
        if is_sharded(self.weight):
            self._load_shard(data, statistics, assign)
            return
        device = data.device if assign else self.weight.device
        current = self._weight_state()
        if not statistics and current is not None and self._is_dense(data):
            loaded = Params4bit.from_packed(self.weight, current).with_data(data)
            loaded.bnb_quantized = False
            loaded = loaded.to(device)
        else:
            loaded = Params4bit.from_prequantized(data, statistics, device=device)
        state = loaded.quant_state
        if state is not None:
            self._check_shape(state)
        if assign:
            self._adopt(loaded)
        elif not (current is not None and state is not None and copy_in_place(self.weight, current, loaded, state)):
            self._adopt(copy.deepcopy(loaded))

    def _check_shape(self, state: QuantState) -> None:
        if state.shape != self.weight_shape:
            raise ValueError(f"its shape is {state.shape}, but the module's is {self.weight_shape}")

    def _load_shard(self, data: Tensor, statistics: dict[str, Any], assign: bool) -> None:
        """Every process loads its own part of the packed data, and all of the statistics."""
        weight, current = self.weight, self._weight_state()
        if not is_sharded(data) or (data.shape, data.dtype) != (weight.shape, weight.dtype):
            raise ValueError(
                f"the weight is a sharded {weight.dtype} tensor of shape {tuple(weight.shape)}, and takes only its "
                f"like, but this is a {type(data).__name__} of {data.dtype} and shape {tuple(data.shape)}; load "
                "before sharding, or through torch.distributed.checkpoint.state_dict with the same quant_storage"
            )
        state = QuantState.from_dict(statistics, (data if assign else weight).device)
        self._check_shape(state)
        if assign:
            self.weight, self.quant_state = nn.Parameter(data, requires_grad=False), state
        elif current is None or not copy_in_place(weight, current, data, state):
            weight.detach().copy_(data)
            self.quant_state = copy.deepcopy(state)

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
