"""Helps an int8 weight out of a checkpoint."""

from typing import Any

import torch
from torch import Tensor

from ..ops.int8 import int8_dequantize
from .int8_params import quantize_weight
from .saved import UnsupportedFormatError

ABSENT = object()


def maybe_rearrange_weight(
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """Take `weight_format` out of a checkpoint, refusing any layout but rows. Old pickles hold this as a load hook."""
    check_layout(state_dict.pop(f"{prefix}weight_format", 0), prefix)


def check_layout(layout: Any, prefix: str = "") -> None:
    if isinstance(layout, Tensor):
        layout = 0 if layout.is_meta else layout.squeeze().tolist()
    if layout not in (0, "row"):
        raise UnsupportedFormatError(
            f"{prefix}weight_format is {layout!r}, but only row-major int8 weights (0 or 'row') can be loaded; "
            "quantize the original model again"
        )


def fit_checkpoint(value: Any, scales: Any, weight: Tensor, has_fp16_weights: bool) -> tuple[Any, Tensor | None]:
    """Convert a checkpoint's weight and scales to the form of a layer's `weight`, or raise `ValueError`."""
    rows = weight.shape[0]
    if scales is not None:
        if not (isinstance(scales, Tensor) and scales.is_floating_point() and scales.shape == (rows,)):
            found = f"shape {tuple(scales.shape)} and {scales.dtype}" if isinstance(scales, Tensor) else repr(scales)
            raise ValueError(f"SCB must hold one floating-point scale for each of {rows} rows, but has {found}")
        scales = scales.detach().float()
    if value is ABSENT:
        return None, scales
    if value.shape != weight.shape:
        raise ValueError(f"size mismatch; the layer has {tuple(weight.shape)}, the checkpoint {tuple(value.shape)}")
    if value.dtype is not torch.int8:
        if scales is not None or not value.is_floating_point():
            raise ValueError(f"it is {value.dtype}, but must be int8 with SCB, or floating-point without")
        if weight.dtype is torch.int8:
            return quantize_weight(value if weight.is_meta else value.detach().to(weight.device))
    elif weight.is_floating_point() and has_fp16_weights:
        if scales is None:
            raise ValueError("SCB is missing, so the int8 weight cannot be decoded for a floating-point layer")
        return int8_dequantize(value, scales.to(value.device), weight.dtype), None
    return value, scales
