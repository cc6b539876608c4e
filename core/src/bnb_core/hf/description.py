"""Says which modules of a model are quantized and how, in the two forms that `config.json` can hold.

A plain `bitsandbytes` entry has one format and a list of layers to skip. Any other model gets a `bnb_core` entry,
whose `modules` maps names to formats. In those names `*` stands for any number.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..functional.stored_state import dtype_name
from ..models.dequantization import float_dtype
from ..models.layer_formats import Format, FourBit, Int8, format_of, layer_format
from ..models.layer_search import expert_projections, generic_name, is_transposed_linear, kept_by_model
from ..models.records import library_of
from ..nn import Experts4bit, Linear4bit, Linear8bitLt

METHOD = "bnb_core"
VERSION = 1
# The format of each quantized weight, by the name that it has in the unquantized model.
Plan = dict[str, Format]
_DTYPE_OPTIONS = "compute_dtype", "quant_storage"
# transformers rebuilds these modules in another layout when it loads a plain checkpoint.
_REBUILT = ("Llama4TextExperts",)


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """For each quantized weight: its name in the unquantized model, and the name of its layer, and that layer."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear4bit) or (isinstance(module, Linear8bitLt) and not module.state.has_fp16_weights):
            yield f"{name}.weight", name, module
        elif isinstance(module, Experts4bit):
            for stack, part in zip(expert_projections(module.activations), ("up", "down"), strict=True):
                yield f"{name}.{stack}", f"{name}.{part}", module.get_submodule(part)


def plan_of(model: nn.Module) -> Plan:
    plan = {}
    for key, _, layer in quantized_layers(model):
        plan[key] = form = format_of(layer)
        if isinstance(form, FourBit):
            compute_dtype = getattr(model.get_submodule(key.rpartition(".")[0]), "compute_dtype", None)
            plan[key] = dataclasses.replace(form, compute_dtype=compute_dtype)
    return plan


def to_options(form: Format) -> dict[str, Any]:
    """A format as JSON."""
    return {"bits": form.bits, **as_json(vars(form))}


def as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: dtype_name(each) if isinstance(each, torch.dtype) else each for name, each in options.items()}


def from_options(options: Mapping[str, Any]) -> Format:
    """The inverse of `to_options`, which also takes dtypes as they are. Options that are left out get defaults."""
    options = dict(options)
    for name in _DTYPE_OPTIONS:
        if isinstance(value := options.get(name), str):
            options[name] = vars(torch).get(value, value)
    form = layer_format(options.pop("bits", 4), options)
    form.check(torch.empty(64, 64, device="meta"))
    return form


def _short_name(model: nn.Module, key: str) -> str:
    """A weight's name in `modules`, which is the same whichever head the model has."""
    return key.removeprefix(f"{getattr(model, 'base_model_prefix', '')}.").removesuffix(".weight")


def linear_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, nn.Linear) or is_transposed_linear(module)]


def marked_entry(model: nn.Module, plan: Plan) -> dict[str, Any]:
    dense = [key for key, _ in model.named_parameters(remove_duplicate=False) if key not in plan]
    groups: dict[str, dict[str, Format | None]] = defaultdict(dict)
    for key in [*plan, *dense]:
        groups[generic_name(_short_name(model, key))][_short_name(model, key)] = plan.get(key)
    modules: dict[str, Any] = {}
    for generic, group in groups.items():
        named = {generic: next(iter(group.values()))} if len(set(group.values())) == 1 else group
        modules |= {name: to_options(form) for name, form in named.items() if form}
    return {"quant_method": METHOD, "version": VERSION, "modules": modules}


def marked_plan(model: nn.Module, modules: Mapping[str, Mapping[str, Any]]) -> Plan:
    """The inverse of `marked_entry`, for the unquantized model."""
    forms = {name: from_options(options) for name, options in modules.items()}
    names = {key: _short_name(model, key) for key, _ in model.named_parameters(remove_duplicate=False)}
    found = {key: forms.get(name) or forms.get(generic_name(name)) for key, name in names.items()}
    return {key: form for key, form in found.items() if form}


def check_version(entry: Mapping[str, Any]) -> None:
    if entry.get("version", VERSION) != VERSION:
        raise ValueError(
            f"This checkpoint is in version {entry['version']!r} of bnb-core's format, but this bnb-core reads only "
            f"version {VERSION}. To open it, upgrade bnb-core"
        )


def plain_entry(model: Any, plan: Plan) -> dict[str, Any] | None:
    """The arguments of the `BitsAndBytesConfig` under which any reader rebuilds this model, if there is one."""
    form, quantized = next(iter(plan.values())), {key.removesuffix(".weight") for key in plan}
    if len(set(map(_as_configured, plan.values()))) > 1 or not all(key.endswith(".weight") for key in plan):
        return None
    is_shared = len({id(model.get_submodule(name).weight) for name in quantized}) < len(quantized)
    if is_shared or any(type(module).__name__ in _REBUILT for module in model.modules()):
        return None
    skip = [name for name in linear_names(model) if name not in quantized]
    # Readers take an entry to skip for any part of a name, each by its own rule.
    patterns = [*skip, *(getattr(model, "_keep_in_fp32_modules", None) or ())]
    if any(f"{pattern}." in f"{name}." for pattern in patterns for name in quantized):
        return None
    is_diffusers = library_of(model) == "diffusers"
    # Without a list transformers skips the last layer, so the checkpoint also loads under another head.
    last = [name for name, _ in model.named_parameters(remove_duplicate=False)][-1].removesuffix(".weight")
    is_usual = not is_diffusers and skip == [last] and model.get_submodule(last) is model.get_output_embeddings()
    entry: dict[str, Any] = {"llm_int8_skip_modules": None if is_usual else skip}
    if isinstance(form, Int8):
        return entry | {"load_in_8bit": True, "llm_int8_threshold": float(form.threshold)}
    if is_diffusers and form.quant_storage.itemsize > 1:
        return None
    return entry | {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": form.quant_type,
        "bnb_4bit_use_double_quant": form.compress_statistics,
        "bnb_4bit_compute_dtype": form.compute_dtype or float_dtype(model),
        "bnb_4bit_quant_storage": form.quant_storage,
    }


def _as_configured(form: Format) -> Format:
    """Less what every reader takes from the saved weight itself."""
    return dataclasses.replace(form, blocksize=0, compress_statistics=False) if isinstance(form, FourBit) else form


def is_plain(entry: Mapping[str, Any]) -> bool:
    return bool(entry.get("load_in_4bit") or entry.get("load_in_8bit"))


def plain_plan(model: nn.Module, entry: Mapping[str, Any], stored: set[str]) -> Plan:
    """The plan of a plain checkpoint, whose `stored` weights are quantized or belong to layers that it skips.

    Readers differ in what they skip, so the tensors decide. A layer that has none is taken as quantized, and so is
    reported as missing, unless it is a head or is named as skipped.
    """
    if entry.get("load_in_8bit"):
        form = from_options({"bits": 8, "threshold": entry.get("llm_int8_threshold", 6.0)})
    else:
        form = from_options({"compute_dtype": entry.get("bnb_4bit_compute_dtype", "float32")})
    kept = set(kept_by_model(model, quantize_head=False, bits=form.bits))
    skip = entry.get("llm_int8_skip_modules") or ()
    tied = getattr(model, "all_tied_weights_keys", {})
    plan = {}
    for name in linear_names(model):
        layer, key = model.get_submodule(name), f"{name}.weight"
        is_skipped = layer in kept or key in tied or any(f"{pattern}." in f"{name}." for pattern in skip)
        if key in stored or not is_skipped:
            plan[key] = form
    return plan
