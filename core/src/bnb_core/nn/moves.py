"""Reads the arguments of `Tensor.to` and its relatives, for parameters that quantize when moved."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device


def named_device(*args: Any, **kwargs: Any) -> torch.device | None:
    """The device that these arguments of `Tensor.to` name."""
    target = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if target is None or isinstance(target, torch.dtype):
        return None
    return target.device if isinstance(target, Tensor) else torch.device(target)


def device_of_kind(kind: str, device: Device) -> torch.device:
    """The device that the argument of `Tensor.cuda` or `Tensor.xpu` names."""
    return torch.device(kind, device) if isinstance(device, int) else torch.device(device or kind)
