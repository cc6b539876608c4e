"""The LLM.int8 linear layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch.sharding import in_process_group, is_sharded
from .._torch.versions import compiled_if_possible
from ..functional.int8_matmul import matmul
from ..functional.int8_state import MatmulLtState
from ..ops.checks import FLOATS
from .int8_params import Int8Params, apply_to_module, hold_codes, quantize_weight, restore_class
from .params4 import plain_tensors
from .saved8 import ABSENT, fit_checkpoint, maybe_rearrange_weight


class Linear8bitLt(torch.nn.Linear):
    """A linear layer that multiplies in int8.

    Input columns with a magnitude of at least `threshold` are multiplied unquantized; 0 turns that off.
    With `has_fp16_weights` the weight stays floating-point and trainable. Otherwise it is quantized
    by the first move to a device, or else by the first call.
    """

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: Any = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.weight = Int8Params(self.weight.data, has_fp16_weights, has_fp16_weights)
        self.index = index
        self.state = MatmulLtState()
        self.state.threshold = threshold
        self.state.has_fp16_weights = has_fp16_weights

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, threshold={self.state.threshold}"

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
        return self.state.SCB if scales is None else scales

    def _own_weight(self) -> Tensor:
        """The weight, with its class and its scales given back if it has lost them."""
        weight = self.weight
        restore_class(weight, self.state.has_fp16_weights)
        if isinstance(weight, Int8Params) and weight.dtype is torch.int8:
            weight.SCB = self._scales(weight)
        return weight

    def _refresh_state(self) -> None:
        """Make `state` show the present weight, and let go of all else that it holds on a device."""
        weight, state = self.weight, self.state
        state.CB, state.SCB = (weight, self._scales(weight)) if weight.dtype is torch.int8 else (None, None)
        state.idx = None

    def init_8bit_state(self) -> None:
        """Quantize the weight where it is, if that is due, and show its codes and scales in `state`."""
        weight = self._own_weight()
        due = weight.is_floating_point() and not (self.state.has_fp16_weights or weight.is_meta)
        if due and isinstance(weight, Int8Params):
            # What is made under inference mode could not be trained through later.
            with torch.inference_mode(False):
                hold_codes(weight, *quantize_weight(weight))
        self._refresh_state()

    @compiled_if_possible
    def forward(self, x: Tensor) -> Tensor:
        weight: Any
        try:  # ten times quicker than `Module.__getattr__`
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # FSDP and parametrizations make them plain attributes
            weight, bias = self.weight, self.bias
        with plain_tensors():
            if is_compiling():
                return matmul(x, weight, None, self._passing_state(weight), 0.0, bias)
            state = self.state
            if weight.dtype is torch.int8:
                scales = self._scales(weight)
                # Offloading libraries move `weight.data` and know nothing of the scales.
                if scales is not None and scales.device != weight.device and not scales.is_meta:
                    scales = scales.to(weight.device)
                state.CB, state.SCB = weight, scales
            elif not state.has_fp16_weights:
                self.init_8bit_state()
            state.is_training = self.training
            if bias is not None and bias.dtype is not x.dtype:
                self._convert_bias(x)
            return matmul(x, weight, None, state, 0.0, bias)

    def _passing_state(self, weight: Tensor) -> MatmulLtState:
        """A state for one call. A compiled region, above all a checkpointed one, must not change the layer."""
        state = MatmulLtState()
        state.threshold, state.has_fp16_weights = self.state.threshold, self.state.has_fp16_weights
        if weight.dtype is torch.int8:
            state.SCB = self._scales(weight)
        elif not state.has_fp16_weights:
            state.CB, state.SCB = quantize_weight(weight)
        return state

    def _convert_bias(self, x: Tensor) -> None:
        """Save later calls the cast, if that is safe and the input is not about to be refused."""
        bias = self.bias
        acceptable = x.dtype in FLOATS and x.device == bias.device and x.shape[-1:] == (self.in_features,)
        if acceptable and type(bias) is torch.nn.Parameter and bias.grad is None and not in_process_group():
            with torch.inference_mode(False):
                bias.data = bias.data.to(x.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear8bitLt:
        if isinstance(self._own_weight(), Int8Params):
            apply_to_module(self, fn, recurse)
        else:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._refresh_state()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._own_weight()
        self._refresh_state()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight.dtype is torch.int8 and (scales := self._scales(self.weight)) is not None:
            destination[f"{prefix}SCB"] = scales if keep_vars else scales.detach()
            destination[f"{prefix}weight_format"] = self.weight_format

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
        # A meta layer has nowhere to copy to, so it takes the saved tensors themselves.
        assign = self.weight.is_meta or local_metadata.get("assign_to_params_buffers", False)
        state_dict, local_metadata = dict(state_dict), {**local_metadata, "assign_to_params_buffers": assign}
        arguments = state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        maybe_rearrange_weight(*arguments)
        weight = self._own_weight()
        saved = state_dict.get(f"{prefix}weight", ABSENT), state_dict.pop(f"{prefix}SCB", None)
        try:
            value, scales = fit_checkpoint(*saved, weight, self.state.has_fp16_weights)
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}")
            return
        if value is not None:
            state_dict[f"{prefix}weight"] = value
            if value.dtype is torch.int8 and weight.is_floating_point() and isinstance(weight, Int8Params):
                hold_codes(weight, torch.empty_like(weight, dtype=torch.int8), weight.SCB)
        kept = getattr(weight, "SCB", None)
        super()._load_from_state_dict(*arguments)

        weight = self._own_weight()
        if scales is None:
            if strict and weight.dtype is torch.int8:
                missing_keys.append(f"{prefix}SCB")
        elif assign:
            kept = scales.to(weight.device)
        elif kept is not None and kept.device == weight.device:
            kept.copy_(scales)  # in place like the codes, so that a captured graph sees both
        else:
            kept = scales.to(weight.device, copy=True)
        vars(weight)["SCB"] = kept
        self._refresh_state()
