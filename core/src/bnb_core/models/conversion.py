"""Converts the linear layers and the fused experts of a model."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.types import Device
from tqdm.auto import tqdm

from .._torch.hooks import hand_over_hooks
from ..functional.four_bit import DEFAULT_BLOCKSIZE
from ..functional.quant_state import QuantState
from ..nn import Experts4bit, GroupedLinear4bit, Int8Params, Linear4bit, Linear8bitLt, Params4bit
from ..ops import int8
from ..ops.checks import FLOATS, check_choice
from ..ops.four_bit import check_quantize
from ..ops.matmul4 import check_stack
from .batches import read_batches
from .calibration.blocks import calibrate
from .layer_search import dense_stack, dense_weight, expert_projections, find_experts, find_layers
from .methods import Format, Rounded, check_method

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
        layer.weight = self._parameter(weight, layer)
        return layer

    def _parameter(self, weight: Tensor, module: nn.Module | None = None) -> Params4bit:
        options = self.blocksize, self.compress_statistics, self.quant_type, self.quant_storage
        return Params4bit(weight, False, None, *options, module)

    def check_experts(self, experts: nn.Module) -> None:
        for name in expert_projections(experts):
            stack = dense_stack(experts, name)
            self.check(stack)
            check_stack(stack.shape, self.blocksize)

    def experts(self, old: nn.Module, device: Device, rounded: Rounded) -> nn.Module:
        """The replacement of fused experts. It takes their projections away from `old`."""
        names, projections = expert_projections(old), []
        for name in names:
            stack = dense_stack(old, name)
            projections.append(GroupedLinear4bit(self._parameter(stack), old._parameters.get(f"{name}_bias")))
            _place(projections[-1], stack, device, rounded.get(name))
        for name in (*names, *(f"{name}_bias" for name in names)):
            old._parameters.pop(name, None)
        return Experts4bit(projections[0], projections[1], old, self.compute_dtype)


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
    method: str = "nearest",
    calibration: Iterable[Any] | None = None,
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

    `bits` is 4, or 8 for LLM.int8, whose only option is the outlier `threshold`. With 4 bits, the fused experts of
    transformers' mixture-of-experts models are replaced too.
    `method` chooses 4-bit scales and codes: "nearest" as bitsandbytes does, "search" with less error, or "calibrated"
    so that results change least on `calibration`, an iterable of the model's inputs (tensors, tuples or dicts).
    `skip` names modules to leave alone, by any run of their dotted name or by a glob. The output head is left
    too unless `quantize_head`, and so is any weight that is shared with a module that stays as it is.
    With `device`, each layer is quantized there and the rest of the model follows. A model on the meta device
    is only made ready to load a quantized checkpoint. If `model` is itself a linear layer, use the result.
    """
    four_bit = _FourBit(quant_type, blocksize, compress_statistics, compute_dtype, quant_storage)
    formats: dict[int, _Format] = {4: four_bit, 8: _Int8(threshold)}
    check_choice("bits", bits, formats)
    check_method(method, bits, calibration)
    defaults = quantize.__kwdefaults__ or {}
    for width, form in formats.items():
        stray = [name for name, value in vars(form).items() if value != defaults[name]]
        if stray and width != bits:
            raise ValueError(f"{stray[0]} applies only to bits={width}, but bits is {bits}; leave one of them out")
    form, patterns = formats[bits], [skip] if isinstance(skip, str) else list(skip)
    layers, experts = find_layers(model, patterns, quantize_head), find_experts(model, patterns)
    for names in layers + experts:
        try:
            module = model.get_submodule(names[0])
            if names in layers:
                form.check(dense_weight(module))
            elif form is four_bit:
                four_bit.check_experts(module)
        except ValueError as error:
            raise ValueError(f"Cannot quantize {names[0] or 'the layer'}, so nothing was changed. {error}") from None
    if experts and form is not four_bit:
        warnings.warn(f"Fused experts, such as {experts[0][0]!r}, stay unquantized; they need bits=4", stacklevel=2)
        experts = []
    stored, calibrated = Format(blocksize, compress_statistics, quant_type, quant_storage), {}
    if calibration is not None:
        calibrated = _calibrated(model, layers + experts, stored, calibration, device, progress)
    for names in tqdm(layers + experts, desc="Quantizing", unit="layer", disable=not progress or bool(calibrated)):
        olds = list(dict.fromkeys(model.get_submodule(name) for name in names))
        rounded = stored.search_all(olds[0], device) if method == "search" else calibrated.pop(olds[0], {})
        news = _layers(olds, form, device, rounded) if names in layers else [four_bit.experts(olds[0], device, rounded)]
        model = cast(M, _replace(model, names, dict(zip(olds, news, strict=True))))
        del olds
    return model if device is None or any(p.is_meta for p in model.parameters()) else model.to(device)


def _calibrated(
    model: nn.Module, groups: list[list[str]], form: Format, inputs: Iterable[Any], device: Device, progress: bool
) -> dict[nn.Module, Rounded]:
    """It changes nothing, so an error or an interruption leaves the model as it was."""
    if any(each.is_meta for each in model.parameters()):
        raise ValueError("Calibrating needs the model's weights, but some are on the meta device; load them first")
    modules, batches = [model.get_submodule(names[0]) for names in groups], read_batches("calibration", inputs)
    found = calibrate(model, modules, form, batches, None if device is None else torch.empty(0, device=device).device)
    return dict(tqdm(found, "Calibrating", len(modules), unit="layer", smoothing=0, disable=not progress))


def _place(module: nn.Module, weight: Tensor, device: Device, packed: tuple[Tensor, QuantState] | None) -> None:
    """Quantize a new module, unless its `weight` has no data or is `packed` already."""
    if packed is not None:
        module.weight = parameter = Params4bit.from_packed(*packed, module=module)
        parameter._tell_module()
    if not weight.is_meta:
        module.to(weight.device if device is None else device)


def _layers(olds: list[nn.Module], form: _Format, device: Device, rounded: Rounded) -> list[nn.Module]:
    """The replacements of linear layers that share one weight."""
    layers: list[nn.Module] = []
    for old in olds:
        weight = dense_weight(old)
        layer = form.layer(weight)
        if layers:
            layer.register_parameter("weight", layers[0].get_parameter("weight"))
        layer.register_parameter("bias", old.bias if isinstance(old.bias, nn.Parameter) else None)
        _place(layer, weight, device, None if layers else rounded.get("weight"))
        layers.append(layer)
    return layers


def _replace(model: nn.Module, names: list[str], replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    """Put new modules where `names` are. Returns the model, which may itself be one of them."""
    for old, new in replacements.items():
        hand_over_hooks(old, new)
        new.train(old.training)
    if names == [""]:
        return replacements[model]
    for name, old in [(name, model.get_submodule(name)) for name in names]:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacements[old])
    return model
