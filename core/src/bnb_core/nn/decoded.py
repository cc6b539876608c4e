"""Lets a floating-point linear layer load a weight that was saved quantized."""

from typing import Any

import torch
from torch import nn

from .._torch.hooks import keep_load_hook
from ..functional import QuantState, dequantize_4bit
from .saved4 import pop_state
from .saved8 import check_layout, fit_checkpoint


def decode_on_load(layer: nn.Linear) -> None:
    keep_load_hook(layer, _decode, True)


def _decode(layer: nn.Linear, saved: dict[str, Any], prefix: str, *_: Any) -> None:
    """Pickles hold this as a load hook."""
    if (data := saved.get(key := f"{prefix}weight")) is None:
        return
    try:
        if statistics := pop_state(key, saved):
            saved[key] = dequantize_4bit(data, QuantState.from_dict(statistics, data.device))
        elif data.dtype is torch.int8:
            check_layout(saved.pop(f"{prefix}weight_format", 0))
            saved[key], _scales = fit_checkpoint(data, saved.pop(f"{prefix}SCB", None), layer.weight, True)
    except ValueError as error:
        raise ValueError(f"While loading {key}: {error}") from None
