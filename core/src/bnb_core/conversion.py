"""Converts the linear layers of a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.types import Device
from tqdm.auto import tqdm

from .functional.four_bit import DEFAULT_BLOCKSIZE
from .layer_search import dense_weight, find_layers
from .nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit
from .ops import int8
from .ops.checks import FLOATS, check_choice
from .ops.four_bit import check_quantize

M = TypeVar("M", bound=nn.Module)


class _Format(Protocol):
    def check(self, weight: Tensor) -> None:
        """Raise `ValueError` if `weight` cannot be quantized."""

    def layer(self, weight: Tensor) -> nn.Linear:
        """A layer without a bias that holds `weight`, and quantizes it when moved to a device."""


@dataclass(frozen=True)
class _FourBit:
    quant_type: str
    blocksize: int
    compress_statistics: bool
    compute_dtype: torch.dtype | None
    quant_storage: torch.dtype

    def check(self, weight: Tensor) -> None:
        check_choice("compute_dtype", self.compute_dtype, (None, *FLOATS))
        check_quantize(weight, self.blocksize, self.quant_type, self.quant_storage)

    def layer(self, weight: Tensor) -> nn.Linear:
        options = self.compute_dtype, self.compress_statistics, self.quant_type, self.quant_storage
        layer = Linear4bit(weight.shape[1], weight.shape[0], False, *options, device="meta")
        # With no dtype of its own, the layer follows each input, and so follows later casts of the model.
        layer.compute_type_is_set = True
        layer.weight = Params4bit(weight, **vars(layer.weight))
        layer.weight.blocksize = self.blocksize
        return layer


@dataclass(frozen=True)
class _Int8:
    threshold: float

    def check(self, weight: Tensor) -> None:
        int8.check_threshold(self.threshold)
        int8.check_quantize(weight)

    def layer(self, weight: Tensor) -> nn.Linear:
        layer = Linear8bitLt(weight.shape[1], weight.shape[0], False, False, self.threshold, device="meta")
        layer.weight = Int8Params(weight, requires_grad=False)
        return layer


def quantize(
    model: M,
    *,
    bits: int = 4,
    quant_type: str = "nf4",
    blocksize: int = DEFAULT_BLOCKSIZE,
    compress_statistics: bool = True,
    compute_dtype: torch.dtype | None = None,
    quant_storage: torch.dtype = torch.uint8,
    threshold: float = 6.0,
    skip: str | Iterable[str] = (),
    quantize_head: bool = False,
    device: Device = None,
    progress: bool = True,
) -> M:
    """Replace the linear layers of `model` by quantized ones, in place and one at a time, and return it.

    `bits` is 4, or 8 for LLM.int8, whose only option is the outlier `threshold`.
    `skip` names modules to leave alone, by any run of their dotted name or by a glob. The output head is left
    too unless `quantize_head`, and so is any weight that is shared with a module that stays as it is.
    With `device`, each layer is quantized there and the rest of the model follows. A model on the meta device
    is only made ready to load a quantized checkpoint. If `model` is itself a linear layer, use the result.
    """
    formats: dict[int, _Format] = {
        4: _FourBit(quant_type, blocksize, compress_statistics, compute_dtype, quant_storage),
        8: _Int8(threshold),
    }
    check_choice("bits", bits, formats)
    defaults = quantize.__kwdefaults__ or {}
    for width, form in formats.items():
        stray = [name for name, value in vars(form).items() if value != defaults[name]]
        if stray and width != bits:
            raise ValueError(f"{stray[0]} applies only to bits={width}, but bits is {bits}; leave one of them out")
    groups = find_layers(model, [skip] if isinstance(skip, str) else list(skip), quantize_head)
    for name, *_ in groups:
        try:
            formats[bits].check(dense_weight(model.get_submodule(name)))
        except ValueError as error:
            raise ValueError(f"Cannot quantize {name or 'the layer'}, so nothing was changed. {error}") from None
    for names in tqdm(groups, desc="Quantizing", unit="layer", disable=not progress):
        model = cast(M, _convert(model, names, formats[bits], device))
    return model if device is None or any(p.is_meta for p in model.parameters()) else model.to(device)


def _convert(model: nn.Module, names: list[str], form: _Format, device: Device) -> nn.Module:
    """Replace the layers that share one weight. Returns the model, which may itself be such a layer."""
    layers: dict[nn.Module, nn.Linear] = {}
    for old in dict.fromkeys(model.get_submodule(name) for name in names):
        weight = dense_weight(old)
        layer = form.layer(weight)
        if layers:
            layer.weight = next(iter(layers.values())).weight
        layer.register_parameter("bias", old.bias if isinstance(old.bias, nn.Parameter) else None)
        if not weight.is_meta:
            layer.to(weight.device if device is None else device)
        # The very same dictionaries, so that the hooks' handles still remove them.
        vars(layer).update(
            {key: value for key, value in vars(old).items() if key.startswith(("_forward", "_backward"))}
        )
        layer._is_full_backward_hook = old._is_full_backward_hook
        layers[old] = layer.train(old.training)
    if names == [""]:
        return layers[model]
    for name, old in [(name, model.get_submodule(name)) for name in names]:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layers[old])
    return model
