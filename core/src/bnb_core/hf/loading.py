"""Opens any checkpoint of bitsandbytes or bnb-core with the core alone."""

import copy
from typing import Any

from ..models.records import library_of
from .checkpoint import is_companion
from .description import METHOD, VERSION, is_plain

_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"


def from_pretrained(model_class: Any, name_or_path: Any, **options: Any) -> Any:
    """`model_class.from_pretrained`, with bnb-core reading the quantized tensors and checking every one.

    transformers and diffusers read a plain bitsandbytes checkpoint themselves, which takes the meta-package. A model
    of diffusers takes only the options `subfolder`, `dtype`, `device` and those of the hub.
    """
    if library_of(model_class) == "diffusers":
        from .diffusers_models import load

        return load(model_class, name_or_path, **options)
    from transformers import AutoConfig, PretrainedConfig

    config = options.pop("config", None) or name_or_path
    if not isinstance(config, PretrainedConfig):
        reader = getattr(model_class, "config_class", None) or AutoConfig
        shared = {name: options[name] for name in (*_HUB_OPTIONS, "trust_remote_code") if name in options}
        loading: dict[str, Any] = {
            name: options.pop(name) for name in ("dtype", "torch_dtype", "quantization_config") if name in options
        }
        # Options such as `num_labels` belong to the config.
        config, options = reader.from_pretrained(config, return_unused_kwargs=True, **options)
        options = {**options, **shared, **loading}
        options.pop("name_or_path", None)
    entry = getattr(config, "quantization_config", None) or {}
    entry = entry if isinstance(entry, dict) else entry.to_dict()
    if is_plain(entry):
        config = copy.deepcopy(config)
        config.quantization_config = {"quant_method": METHOD, "version": VERSION, "plain": entry}
    wants_report = options.pop("output_loading_info", False)
    model, report = model_class.from_pretrained(name_or_path, config=config, output_loading_info=True, **options)
    # Without an entry, transformers takes int8 codes for weights, and only passes over their scales.
    if scales := sorted(filter(is_companion, () if entry else report["unexpected_keys"])):
        raise ValueError(
            f"The checkpoint has {scales[0]}, but its config.json does not say that it is quantized. Quantize the "
            "whole model and not a part of it, with skip for the rest, and save it again"
        )
    return (model, report) if wants_report else model
