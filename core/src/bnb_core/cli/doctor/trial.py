"""Runs real kernels and checks what they return."""

import torch

from ...backends import Backend, backend_for, using
from ...functional import dequantize_4bit, quantize_4bit

# NF4 keeps about 9% of error on normal data.
_MAX_ERROR = 0.12


def trial(device: str) -> str | None:
    """Quantize and dequantize on a device. Returns what went wrong, if anything did."""
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    try:
        with using(Backend(), "cpu"):
            expected = _round_trip(x)
        if (expected - x).norm() > _MAX_ERROR * x.norm():
            return "the reference does not restore its input"
        x = x.to(device)
        if device != "cpu" and backend_for(x).plugin is None:
            return "the reference ran instead of a kernel"
        if not torch.equal(_round_trip(x).cpu(), expected):
            return "the kernels disagree with the reference"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _round_trip(x: torch.Tensor) -> torch.Tensor:
    return dequantize_4bit(*quantize_4bit(x, quant_type="nf4"))
