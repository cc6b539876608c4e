"""Converts the linear layers and the fused experts of a model."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.types import Device
from tqdm.auto import tqdm

from ..functional.four_bit import DEFAULT_BLOCKSIZE
from ..nn import Params4bit
from ..nn.decoded import decode_on_load
from .batches import read_batches
from .calibration.blocks import calibrate
from .direct_reads import read_directly
from .layer_formats import Format, FourBit, experts_for, layer_format, linear_for
from .layer_search import check_no_adapters, dense_weights, find_experts, find_layers
from .methods import Format as Stored
from .methods import Rounded, check_method
from .offloading import check_offloaded_by_layer, is_dispatched, reclaim
from .records import update_records
from .replacement import replace

M = TypeVar("M", bound=nn.Module)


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
    A model of transformers or diffusers then saves, loads and trains as if it had been loaded quantized.
    """
    options = {
        "quant_type": quant_type,
        "blocksize": blocksize,
        "compress_statistics": compress_statistics,
        "compute_dtype": compute_dtype,
        "quant_storage": quant_storage,
        "threshold": threshold,
    }
    form, patterns = layer_format(bits, options), [skip] if isinstance(skip, str) else list(skip)
    check_method(method, bits, calibration)
    check_offloaded_by_layer(model)
    layers, experts = find_layers(model, patterns, quantize_head, bits), find_experts(model, patterns)
    if experts and not isinstance(form, FourBit):
        warnings.warn(f"Fused experts, such as {experts[0][0]!r}, stay unquantized; they need bits=4", stacklevel=2)
        experts = []
    check_no_adapters(model, layers)
    for names in layers + experts:
        check_module(model, names[0], form)
    stays_in_place = is_dispatched(model)
    stored, calibrated = Stored(blocksize, compress_statistics, quant_type, quant_storage), {}
    if calibration is not None:
        calibrated = _calibrated(model, layers + experts, stored, calibration, device, progress)

    def rounding(module: nn.Module, device: Device) -> Rounded:
        return stored.search_all(module, device) if method == "search" else calibrated.pop(module, {})

    for names in tqdm(layers + experts, desc="Quantizing", unit="layer", disable=not progress or bool(calibrated)):
        model = cast(M, convert(model, names, form, device, rounding))
    if not (device is None or stays_in_place or any(p.is_meta for p in model.parameters())):
        nn.Module.to(model, device)
    _accept_quantized(model, bits)
    update_records(model)
    return model


def _accept_quantized(model: nn.Module, bits: int) -> None:
    """A `state_dict` from bitsandbytes, or from the first release, has codes for the layers that are read directly."""
    for name, module in model.named_modules():
        for layer in read_directly(name, module, bits):
            if type(layer) is nn.Linear:
                decode_on_load(layer)


def _calibrated(
    model: nn.Module, groups: list[list[str]], form: Stored, inputs: Iterable[Any], device: Device, progress: bool
) -> dict[nn.Module, Rounded]:
    """It changes nothing, so an error or an interruption leaves the model as it was."""
    if any(each.is_meta for each in model.parameters()):
        raise ValueError("Calibrating needs the model's weights, but some are on the meta device; load them first")
    modules, batches = [model.get_submodule(names[0]) for names in groups], read_batches("calibration", inputs)
    where = None if device is None else torch.empty(0, device=device).device
    found = calibrate(model, modules, lambda module, name: form, batches, where)
    return dict(tqdm(found, "Calibrating", len(modules), unit="layer", smoothing=0, disable=not progress))


def check_module(model: nn.Module, name: str, form: Format) -> None:
    try:
        for weight in dense_weights(model.get_submodule(name)).values():
            form.check(weight)
    except ValueError as error:
        raise ValueError(f"Cannot quantize {name or 'the layer'}, so nothing was changed. {error}") from None


def convert(
    model: nn.Module, names: list[str], form: Format, device: Device, rounding: Callable[[nn.Module, Device], Rounded]
) -> nn.Module:
    """Quantize one result of `find_layers` or `find_experts`. Returns the model, which may itself be replaced.

    `rounding` gives those of a module's weights that are not to be rounded to the nearest code.
    """
    olds = list(dict.fromkeys(model.get_submodule(name) for name in names))
    placements = [reclaim(old) for old in olds]
    device = placements[0].device if placements[0] else device
    rounded = rounding(olds[0], device)
    weights = [
        Params4bit.from_packed(*rounded[name]).to(weight.device if device is None else device)
        if name in rounded
        else form.parameter(weight, device)
        for name, weight in dense_weights(olds[0]).items()
    ]
    news: list[nn.Module]
    if len(weights) > 1 and isinstance(form, FourBit):
        news = [experts_for(olds[0], weights, form.compute_dtype)]
    else:
        news = [linear_for(old, form, weights[0]) for old in olds]
    model = replace(model, names, dict(zip(olds, news, strict=True)))
    for new, placement in zip(news, placements, strict=True):
        if placement:
            placement.apply(new)
    return model
