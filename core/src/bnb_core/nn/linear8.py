"""The LLM.int8 linear layer."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch.versions import compiled_if_possible
from ..functional.int8_matmul import matmul
from .inference import outside_inference
from .int8_params import Int8Params, quantize_weight
from .module8 import Module8bit, new_state
from .params4 import plain_tensors


class Linear8bitLt(Module8bit, torch.nn.Linear):
    """A linear layer that multiplies in int8.

    Input columns with a magnitude of at least `threshold` are multiplied unquantized; 0 turns that off.
    With `has_fp16_weights` the weight stays floating-point and trainable. Otherwise it is quantized
    by the first move to a device. While it is floating-point, each call quantizes a copy.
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
        with outside_inference():
            super().__init__(input_features, output_features, bias, device)
        self.weight = Int8Params(self.weight.data, has_fp16_weights, has_fp16_weights)
        self.index = index
        self.state = new_state(has_fp16_weights, threshold)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, threshold={self.state.threshold}"

    def init_8bit_state(self) -> None:
        """Quantize the weight where it is, if that is due, and show its codes and scales in `state`."""
        weight = self._own_weight()
        if isinstance(weight, Int8Params) and not (self.state.has_fp16_weights or weight.is_meta):
            weight._quantize(weight.device)
        self._sync_with_weight()

    @compiled_if_possible
    def forward(self, x: Tensor) -> Tensor:
        weight: Any
        try:  # ten times quicker than `Module.__getattr__`
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # FSDP and parametrizations make them plain attributes
            weight, bias = self.weight, self.bias
        state = self.state
        if is_compiling():  # a compiled region, above all a checkpointed one, must not change the layer
            state = new_state(state.has_fp16_weights, state.threshold)
        state.is_training = self.training
        with plain_tensors():
            if weight.dtype is torch.int8:
                state.CB, state.SCB = weight, self._scales_beside(weight)
            elif not state.has_fp16_weights:
                self._warn_unquantized(x)
                state.CB, state.SCB = quantize_weight(weight)
                try:
                    return matmul(x, weight, None, state, 0.0, bias)
                finally:
                    state.reset_grads()
            return matmul(x, weight, None, state, 0.0, bias)
