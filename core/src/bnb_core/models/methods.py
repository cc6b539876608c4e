"""The ways of choosing a 4-bit weight's scales and codes. All give the same stored format."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from ..functional.four_bit import search_4bit
from ..functional.quant_state import QuantState
from ..ops.checks import check_choice
from .layer_formats import FourBit
from .layer_search import dense_weights

METHODS = "nearest", "search", "calibrated"
# The results of `quantize_4bit` for a module's weights, by the parameter's name.
Rounded = dict[str, tuple[Tensor, QuantState]]


class Format(NamedTuple):
    """The options of `search_4bit`."""

    blocksize: int
    compress_statistics: bool
    quant_type: str
    quant_storage: torch.dtype

    @classmethod
    def of(cls, form: FourBit) -> "Format":
        return cls(form.blocksize, form.compress_statistics, form.quant_type, form.quant_storage)

    def search(self, weight: Tensor) -> tuple[Tensor, QuantState]:
        return search_4bit(weight, **self._asdict())

    def search_all(self, module: nn.Module, device: Device = None) -> Rounded:
        """The weights of a linear layer or of fused experts, if they have data."""
        weights = dense_weights(module).items()
        return {name: self.search(weight.to(device)) for name, weight in weights if not weight.is_meta}


def check_method(method: str, bits: int, calibration: Iterable[Any] | None) -> None:
    check_choice("method", method, METHODS)
    if method != "nearest" and bits != 4:
        raise ValueError(f"method={method!r} applies only to bits=4, but bits is {bits}; leave one of them out")
    if method == "calibrated" and calibration is None:
        raise ValueError("method='calibrated' needs calibration=, an iterable of the model's inputs; or use 'search'")
    if method != "calibrated" and calibration is not None:
        raise ValueError(f"method={method!r} takes no calibration; pass method='calibrated' to use it")
