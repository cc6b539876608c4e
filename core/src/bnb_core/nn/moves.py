"""Moves and casts, as quantized weights and their modules need them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from ..functional.quant_state import QuantState
from .inference import ordinary

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def named_device(*args: Any, **kwargs: Any) -> torch.device | None:
    """The device that these arguments of `Tensor.to` name."""
    target = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if target is None or isinstance(target, torch.dtype):
        return None
    return target.device if isinstance(target, Tensor) else torch.device(target)


def device_of_kind(kind: str, device: Device) -> torch.device:
    """The device that the argument of `Tensor.cuda` or `Tensor.xpu` names."""
    return torch.device(kind, device) if isinstance(device, int) else torch.device(device or kind)


def dtype_after(convert: Callable[[Tensor], Tensor], dtype: torch.dtype) -> torch.dtype:
    """What one of `nn.Module`'s conversions makes of a floating-point dtype."""
    return convert(torch.empty(0, dtype=dtype, device="cpu")).dtype


def keeping_bits(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply one of `nn.Module`'s conversions, except for any change of dtype."""
    bits = ordinary(tensor.detach()).view(_INTEGERS[tensor.element_size()])
    result = function(bits)
    # Only `Module.type` casts integers.
    return (result if result.dtype is bits.dtype else bits.to(result.device)).view(tensor.dtype)


def keeping_values(function: Callable[[Tensor], Tensor], scales: Tensor) -> Tensor:
    """`keeping_bits`, except that `to_empty` only moves. FSDP refills emptied parameters, but knows of no scales."""
    result = keeping_bits(function, scales)
    unchanged = result.untyped_storage() is scales.untyped_storage()
    return result if unchanged or scales.is_meta else result.copy_(scales)


def convert_state(function: Callable[[Tensor], Tensor], state: QuantState) -> None:
    """`keeping_values` for each tensor of a state, in place."""
    state.replace_tensors(lambda tensor: keeping_values(function, tensor))


def follow(state: QuantState, weight: Tensor) -> None:
    """Offloading libraries move `weight.data` and know nothing of the state."""
    if state.absmax.device != weight.device and not weight.is_meta:
        state.to(weight.device)
