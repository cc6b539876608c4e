"""Linear layers with 4-bit weights."""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.types import Device

from .._torch.autocast import autocast_dtype
from .._torch.versions import compiled_if_possible
from ..ops.checks import FLOATS, check_choice, check_device
from ..ops.matmul4 import matmul4
from .inference import outside_inference
from .module4 import Module4bit
from .moves import follow
from .params4 import Params4bit, plain_tensors

_CASTABLE = (*FLOATS, torch.float64)


class Linear4bit(Module4bit, nn.Linear):
    """`nn.Linear` with a frozen 4-bit weight, which is quantized when the layer is first moved to a device.

    The input is cast to `compute_dtype` and the result cast back. Left unset, `compute_dtype` becomes
    that of the first input, unless that is float16. Under autocast, its dtype takes the place of float32.
    `compress_statistics` quantizes the scales too. The attribute `int8` is passed on as that of `matmul_4bit`.
    """

    int8 = False

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        check_choice("compute_dtype", compute_dtype, (None, *FLOATS))
        with outside_inference():
            super().__init__(input_features, output_features, bias, device)
        self.weight = Params4bit(
            self.weight.data,
            compress_statistics=compress_statistics,
            quant_type=quant_type,
            quant_storage=quant_storage,
            module=self,
        )
        self.compute_dtype = compute_dtype
        self.compute_type_is_set = compute_dtype is not None
        self.quant_state = None
        self.quant_storage = quant_storage

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def set_compute_type(self, x: Tensor) -> None:
        """Compute in the dtype of `x` from now on, if that is float32 or bfloat16."""
        if x.dtype in (torch.float32, torch.bfloat16):
            self.compute_dtype = x.dtype

    @compiled_if_possible
    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor | None
        bias: Tensor | None
        try:  # ten times quicker than `Module.__getattr__`
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # FSDP and parametrizations make them plain attributes
            weight, bias = self.weight, self.bias
        input_dtype = x.dtype
        state = getattr(weight, "quant_state", None) or self._state_beside_weight()
        if state is None or weight is None:
            return self._unquantized_forward(x)
        if not self.compute_type_is_set and not is_compiling():
            self._check_input(x)
            self.set_compute_type(x)
            self.compute_type_is_set = True
        dtype = self.compute_dtype or input_dtype
        if dtype is torch.float32:
            dtype = autocast_dtype(x) or dtype
        if dtype is not input_dtype:
            check_choice("The input's dtype", input_dtype, _CASTABLE)
            x = x.to(dtype)
        with plain_tensors():
            if state.absmax.device != weight.device:  # saves a call
                follow(state, weight)
            y = matmul4(x, state.weight(weight), bias, False, None, self.int8)
        return y if dtype is input_dtype else y.to(input_dtype)

    def _check_input(self, x: Tensor) -> None:
        """Refuse a bad input before the layer adapts itself to it."""
        check_choice("The input's dtype", x.dtype, _CASTABLE if self.compute_dtype else FLOATS)
        check_device("The input", x, self.weight.device)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"The input's last size must be {self.in_features}, but its shape is {tuple(x.shape)}")

    def _unquantized_forward(self, x: Tensor) -> Tensor:
        self._warn_unquantized(x)
        return nn.functional.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class LinearFP4(Linear4bit):
    """`Linear4bit` with `quant_type="fp4"`."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(
            input_features, output_features, bias, compute_dtype, compress_statistics, "fp4", quant_storage, device
        )


class LinearNF4(Linear4bit):
    """`Linear4bit` with `quant_type="nf4"`, which suits normally distributed weights."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(
            input_features, output_features, bias, compute_dtype, compress_statistics, "nf4", quant_storage, device
        )
