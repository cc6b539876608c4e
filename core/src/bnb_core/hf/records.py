"""Keeps the attributes by which transformers, diffusers, peft and their clients know that a model is quantized."""

import functools
import sys
import warnings
from importlib.util import find_spec
from typing import Any

from .._torch.hooks import keep_load_hook
from ..models.layer_formats import FourBit, Int8
from ..models.records import library_of
from .checkpoint import accept_saved_tensors
from .description import Plan, marked_entry, plain_entry, plan_of

_FLAGS = "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit"
# The flags make these methods refuse what our layers can do, or import bitsandbytes, which may be absent.
_CASTS = "to", "half", "float", "cuda"
_COUNT = "num_parameters"


def update_record(model: Any) -> None:
    """Describe a model of transformers or diffusers as it is now."""
    plan = plan_of(model)
    if not plan:
        if _is_ours_to_forget(model):
            _forget(model)
        return
    record = _record_in_transformers if library_of(model) == "transformers" else _record_in_diffusers
    record(model, plan)
    kinds = set(map(type, plan.values()))
    has_names = find_spec("bitsandbytes") is not None
    if Int8 in kinds and "peft" in sys.modules and not has_names and not getattr(model, "is_loaded_in_8bit", False):
        warnings.warn(
            "peft knows int8 layers only through the bitsandbytes meta-package, which is not installed. Adapters "
            "train, but peft's own merge would lose them; merge with bnb_core.hf.merge",
            stacklevel=2,
        )
    model.is_quantized, model.is_loaded_in_4bit, model.is_loaded_in_8bit = True, FourBit in kinds, Int8 in kinds
    for name in _CASTS:
        vars(model).setdefault(name, functools.partial(_cast, model, name))
    if not has_names:
        vars(model).setdefault(_COUNT, functools.partial(_without_flags, model, _COUNT))


def _record_in_transformers(model: Any, plan: Plan) -> None:
    from transformers.utils.quantization_config import BitsAndBytesConfig, QuantizationMethod

    from .config import QuantizationConfig
    from .quantizer import Quantizer

    plain = plain_entry(model, plan)
    config = BitsAndBytesConfig(**plain) if plain else QuantizationConfig.from_dict(marked_entry(model, plan))
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(config, pre_quantized=False)
    model.hf_quantizer.quantization_config = model.config.quantization_config = config
    model.quantization_method = QuantizationMethod.BITS_AND_BYTES if plain else config.quant_method
    keep_load_hook(model, accept_saved_tensors, not plain)


def _record_in_diffusers(model: Any, plan: Plan) -> None:
    from diffusers.quantizers.quantization_config import BitsAndBytesConfig, QuantizationMethod

    from .diffusers_models import Quantizer

    plain = plain_entry(model, plan)
    config: Any = BitsAndBytesConfig(**plain) if plain else marked_entry(model, plan)
    model.register_to_config(quantization_config=config)
    model.hf_quantizer, model.quantization_method = Quantizer(config), QuantizationMethod.BITS_AND_BYTES


def _is_ours_to_forget(model: Any) -> bool:
    return getattr(model, "quantization_method", None) in ("bitsandbytes", "bnb_core")


def _forget(model: Any) -> None:
    for name in *_FLAGS, "hf_quantizer":
        vars(model).pop(name, None)
    for name in *_CASTS, _COUNT:
        if getattr(vars(model).get(name), "func", None) in (_cast, _without_flags):
            del vars(model)[name]
    model.is_quantized = False
    if library_of(model) == "diffusers":
        entries = {name: value for name, value in model.config.items() if "quantization" not in name}
        model._internal_dict = type(model.config)(entries)
        return
    keep_load_hook(model, accept_saved_tensors, False)
    vars(model).pop("_weight_conversions", None)
    for module in model.modules():
        if library_of(module) == "transformers":
            for name in "quantization_config", "_is_quantized", "_pre_quantization_dtype":
                vars(module.config).pop(name, None)


def _without_flags(model: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    flags = {name: vars(model).pop(name) for name in _FLAGS if name in vars(model)}
    try:
        return getattr(type(model), method)(model, *args, **kwargs)
    finally:
        vars(model).update(flags)


def _cast(model: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    before = model.dtype
    result = _without_flags(model, method, *args, **kwargs)
    if model.dtype is not before:
        update_record(model)  # a plain checkpoint names the dtype of its products
    return result
