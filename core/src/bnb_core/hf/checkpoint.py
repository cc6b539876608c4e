"""The quantized tensors of a saved model.

They have the names of the weights that they stand for, with their scales beside them as bitsandbytes saves them. In a
checkpoint that is not plain, none has its weight's shape, so that a reader without bnb-core fails on the first.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..functional.stored_state import PACKED_KEY
from ..models.layer_formats import Format, FourBit
from ..nn import Experts4bit, Int8Params, Linear8bitLt, Params4bit
from ..nn.saved8 import check_layout, fit_checkpoint
from .description import Plan, quantized_layers

_FOUR_BIT = r"\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+)"
# What follows a weight's name in the keys of its companions. Those of int8 replace the word `weight`.
_COMPANION = re.compile(rf"(?P<weight>.+?)(?P<four_bit>{_FOUR_BIT})|(?P<layer>.+)(?P<int8>\.SCB|\.weight_format)")


def read_files(files: Iterable[Any]) -> dict[str, Tensor]:
    """Every tensor, mapped from its file and not yet read."""
    tensors: dict[str, Tensor] = {}
    for file in map(str, files):
        is_safe = file.endswith(".safetensors")
        tensors |= load_file(file) if is_safe else torch.load(file, "cpu", weights_only=True, mmap=True)
    return tensors


def by_weight(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Each weight's tensors by their suffix, which is empty for the weight itself."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if found := _COMPANION.fullmatch(key):
            groups[found["weight"] or f"{found['layer']}.weight"][found["four_bit"] or found["int8"]] = tensor
        else:
            groups[key][""] = tensor
    return dict(groups)


def full_key(key: str, suffix: str) -> str:
    return (key.removesuffix(".weight") if suffix in (".SCB", ".weight_format") else key) + suffix


def is_companion(key: str) -> bool:
    return _COMPANION.fullmatch(key) is not None


def is_quantized(group: Mapping[str, Tensor]) -> bool:
    return group.keys() != {""}


def check_keys(plan: Plan, groups: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Refuse a checkpoint whose quantized tensors are not those of the plan."""
    missing, extra = [], []
    for key, form in plan.items():
        found = set(groups.get(key, ()))
        if isinstance(form, FourBit):
            kinds = sorted(suffix for suffix in found if PACKED_KEY in suffix) or [f".{PACKED_KEY}{form.quant_type}"]
            nested = {".nested_absmax", ".nested_quant_map"}
            needed = {"", ".absmax", ".quant_map", kinds[0], *(nested if found & nested else ())}
        else:
            needed = {"", ".SCB", *(found & {".weight_format"})}
        missing += [full_key(key, suffix) for suffix in sorted(needed - found)]
        extra += [full_key(key, suffix) for suffix in sorted(found - needed)]
    for key, group in groups.items():
        if key not in plan and is_quantized(group):
            extra += [full_key(key, suffix) for suffix in sorted(group) if suffix]
    faults = [
        f"{verb} {', '.join(keys[:3])}" + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
        for verb, keys in (("lacks", missing), ("has no place in this model for", extra))
        if keys
    ]
    if faults:
        raise ValueError(
            f"The quantized checkpoint {', and '.join(faults)}. It is incomplete, or config.json describes another "
            "model. Download it again, or quantize the original model again"
        )


def read_weight(key: str, form: Format, group: Mapping[str, Tensor], shape: torch.Size) -> Any:
    """The parameter for a weight of `shape`. It shares the memory of the saved tensors."""
    data = group[""]
    try:
        if isinstance(form, FourBit):
            weight = Params4bit.from_prequantized(data, {k: v for k, v in group.items() if k}, device=data.device)
            assert weight.quant_state is not None
            if (found := weight.quant_state.shape) != shape:
                raise ValueError(f"its shape is {tuple(found or ())}, but the model's is {tuple(shape)}")
            return weight
        check_layout(group.get(".weight_format", 0))
        if data.shape == (shape.numel(),):
            data = data.view(shape)
        data, scales = fit_checkpoint(data, group[".SCB"], torch.empty(shape, dtype=torch.int8, device="meta"), False)
        return Int8Params(data, requires_grad=False, SCB=scales)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"Cannot load the quantized tensor {key}: {error}") from None


def _suffixes(layer: Any) -> list[str]:
    found = [each.removeprefix("weight") for each in ("weight", *layer._saved_beside("weight"))]
    return [{"SCB": ".SCB", "_format": ".weight_format"}.get(suffix, suffix) for suffix in found]


def _experts_names(model: nn.Module) -> dict[str, str]:
    """The saved name of each key that a module of experts has in the `state_dict`."""
    names: dict[str, str] = {}
    for key, name, layer in quantized_layers(model):
        if not key.endswith(".weight"):
            names |= {f"{name}.weight{suffix}": key + suffix for suffix in _suffixes(layer)}
            names[f"{name}.bias"] = f"{key}_bias"
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts4bit):
            names |= {f"{name}.activations.{key}": f"{name}.{key}" for key in module.activations.state_dict()}
    return names


def saved_tensors(model: nn.Module, state_dict: Mapping[str, Tensor], plain: bool) -> dict[str, Tensor]:
    """A model's `state_dict` as it is saved."""
    names, seen = _experts_names(model), set()
    tensors = {names.get(key, key): tensor for key, tensor in state_dict.items()}
    for key, _, layer in quantized_layers(model):
        if not plain and isinstance(layer, Linear8bitLt):
            tensors[key] = tensors[key].flatten()
        # The files cannot hold one tensor under two names.
        for each in [full_key(key, suffix) for suffix in _suffixes(layer)] if id(layer.weight) in seen else ():
            tensors[each] = tensors[each].clone()
        seen.add(id(layer.weight))
    return tensors


def accept_saved_tensors(model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *rest: object) -> None:
    """A load pre-hook that undoes `saved_tensors`. The Trainer resumes by handing the files to `load_state_dict`."""
    for own, saved in _experts_names(model).items():
        if prefix + saved in state_dict:
            state_dict[prefix + own] = state_dict.pop(prefix + saved)
    for key, _, layer in quantized_layers(model):
        codes = state_dict.get(prefix + key)
        if isinstance(layer, Linear8bitLt) and codes is not None and codes.shape == (layer.weight.numel(),):
            state_dict[prefix + key] = codes.view(layer.weight.shape)
