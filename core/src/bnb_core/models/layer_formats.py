"""The formats that a layer can be converted to, and the modules that hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.types import Device

from ..functional.four_bit import DEFAULT_BLOCKSIZE
from ..nn import Experts4bit, GroupedLinear4bit, Int8Params, Linear4bit, Linear8bitLt, Params4bit
from ..ops import int8
from ..ops.checks import FLOATS, check_choice
from ..ops.four_bit import check_quantize
from ..ops.matmul4 import check_stack
from .layer_search import expert_projections, is_transposed_linear


@dataclass(frozen=True)
class FourBit:
    bits: ClassVar[int] = 4
    quant_type: str = "nf4"
    blocksize: int = DEFAULT_BLOCKSIZE
    compress_statistics: bool = True
    compute_dtype: torch.dtype | None = None
    quant_storage: torch.dtype = torch.uint8

    def check(self, weight: Tensor) -> None:
        """Raise `ValueError` if this matrix, or stack of experts, cannot be quantized."""
        check_choice("compute_dtype", self.compute_dtype, (None, *FLOATS))
        check_quantize(weight, self.blocksize, self.quant_type, self.quant_storage)
        if weight.ndim == 3:
            check_stack(weight.shape, self.blocksize)

    def parameter(self, weight: Tensor, device: Device = None) -> Params4bit:
        """`weight` quantized on `device`, or where it is. One that has no data is only wrapped."""
        options = self.blocksize, self.compress_statistics, self.quant_type, self.quant_storage
        parameter = Params4bit(weight, False, None, *options)
        return parameter if weight.is_meta else parameter.to(weight.device if device is None else device)

    def layer(self, weight: Any) -> nn.Linear:
        """A layer without a bias that holds the result of `parameter`."""
        rows, columns = weight.shape if weight.quant_state is None else weight.quant_state.shape
        options = self.compute_dtype, self.compress_statistics, self.quant_type, weight.quant_storage
        layer = Linear4bit(columns, rows, False, *options, device="meta")
        # With no dtype of its own, the layer follows each input, and so follows later casts of the model.
        layer.compute_type_is_set = True
        layer.weight, weight.module = weight, weight.module or layer
        return layer


@dataclass(frozen=True)
class Int8:
    bits: ClassVar[int] = 8
    threshold: float = 6.0

    def check(self, weight: Tensor) -> None:
        int8.check_threshold(self.threshold)
        int8.check_quantize(weight)

    def parameter(self, weight: Tensor, device: Device = None) -> Int8Params:
        parameter = Int8Params(weight, requires_grad=False)
        return parameter if weight.is_meta else parameter.to(weight.device if device is None else device)

    def layer(self, weight: Any) -> nn.Linear:
        layer = Linear8bitLt(weight.shape[1], weight.shape[0], False, False, self.threshold, device="meta")
        layer.weight = weight
        layer._sync_with_weight()
        return layer


Format = FourBit | Int8
WIDTHS: dict[int, type[Format]] = {4: FourBit, 8: Int8}


def layer_format(bits: int, options: Mapping[str, Any]) -> Format:
    """The format with these options. Those of the other width must have their defaults."""
    check_choice("bits", bits, WIDTHS)
    defaults = {width: vars(kind()) for width, kind in WIDTHS.items()}
    for name, value in options.items():
        check_choice("An option of a format", name, [known for each in defaults.values() for known in each])
        width = next(width for width in WIDTHS if name in defaults[width])
        if width != bits and value != defaults[width][name]:
            raise ValueError(f"{name} applies only to bits={width}, but bits is {bits}; leave one of them out")
    return WIDTHS[bits](**{name: value for name, value in options.items() if name in defaults[bits]})


def format_of(layer: Any) -> Format:
    """The format of a quantized linear layer, or of a stack of experts."""
    if isinstance(layer, Linear8bitLt):
        return Int8(layer.state.threshold)
    weight, compute_dtype = layer.weight, getattr(layer, "compute_dtype", None)
    if (state := getattr(weight, "quant_state", None) or layer.quant_state) is None:
        options = weight.quant_type, weight.blocksize, weight.compress_statistics
    else:
        options = state.quant_type, state.blocksize, state.nested
    return FourBit(*options, compute_dtype, layer.quant_storage)


def linear_for(old: nn.Module, form: Format, weight: Tensor) -> nn.Linear:
    """The replacement of a linear layer, given its quantized weight."""
    layer = form.layer(weight)
    layer.register_parameter("bias", old._parameters.get("bias"))
    if is_transposed_linear(old):
        vars(layer)["source_cls"] = type(old)  # transformers' name for it
    return layer


def experts_for(old: nn.Module, stacks: Sequence[Any], compute_dtype: torch.dtype | None) -> Experts4bit:
    """The replacement of fused experts, given their quantized stacks. It takes the projections away from `old`."""
    projections = []
    for name, stack in zip(expert_projections(old), stacks, strict=True):
        del old._parameters[name]
        projections.append(GroupedLinear4bit(stack, old._parameters.pop(f"{name}_bias", None)))
    return Experts4bit(projections[0], projections[1], old, compute_dtype)
