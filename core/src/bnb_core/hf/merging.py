"""Merges adapters into a quantized model without rounding them away."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from peft import PeftModel, PeftType
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..models.dequantization import (
    check_decodable,
    decoded,
    dequantize,
    float_dtype,
    quantized_parts,
    replace_by_dense,
    source_dtype,
)
from ..models.layer_search import matches
from ..nn import Experts4bit
from ..nn.quantized_module import QuantizedModule
from ..ops.checks import FLOATS, check_choice
from .lora_experts import ParamWrapper
from .requantizing import Requantizing

_HALVES = torch.bfloat16, torch.float16


@torch.no_grad()
def merge(
    peft_model: PeftModel,
    *,
    dtype: torch.dtype | None = None,
    adapters: Sequence[str] | None = None,
    bits: int | None = None,
    calibration: Iterable[Any] | None = None,
    progress: bool = True,
) -> Any:
    """The base model in floating point, with its active LoRA `adapters` added in. `peft_model` is used up.

    Each weight is decoded and updated in float32, and rounded once to `dtype`. By default that is the 16-bit dtype
    that the model was loaded in, or else bfloat16.
    With `bits=4` the result is quantized again as the base model was, with codes that keep the adapters' effect on
    `calibration`: batches of the model's inputs, best from the fine-tune's own data.
    """
    check_choice("dtype", dtype, (None, *FLOATS))
    names = _checked_adapters(peft_model, adapters)
    model: Any = peft_model.get_base_model()
    check_decodable(model)
    again = Requantizing(model, bits, calibration) if bits is not None or calibration is not None else None
    dtype = dtype or _half_dtype(model)
    for name in [name for name, module in model.named_modules() if _is_outermost(name, module)]:
        wrapper = model.get_submodule(name)
        base = wrapper.get_base_layer()
        if isinstance(base, Experts4bit) or (isinstance(base, QuantizedModule) and isinstance(base, nn.Linear)):
            weights = [merged_weight(wrapper, part, names).to(dtype) for part in quantized_parts(base)]
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, base)
            replace_by_dense(model, [name], weights)
    dequantize(model, dtype)
    _untie_adapted(model, names)
    model = peft_model.merge_and_unload(adapter_names=names)
    _cast_parameters(model, dtype)
    return model if again is None else again.apply(model, dtype, progress)


def merged_weight(wrapper: Any, layer: Any, adapters: Sequence[str]) -> Tensor:
    """The float32 weight of a quantized `layer`, plus what `wrapper` adds to it. The layer's bias is updated."""
    weight = decoded(layer, torch.float32)
    if isinstance(wrapper, ParamWrapper):
        for update in wrapper.unmerged_updates(layer, adapters):
            weight.baddbmm_(update.b.to(weight), update.a.to(weight), alpha=update.scale)
        return weight
    for name in adapters:
        if name not in wrapper.lora_A or name in wrapper.merged_adapters:
            continue
        if name in wrapper.lora_variant:  # such as DoRA
            weight = wrapper.lora_variant[name].merge_safe(wrapper, name, weight).float()
        else:
            down, up = (side[name].weight.to(weight) for side in (wrapper.lora_A, wrapper.lora_B))
            weight = torch.addmm(weight, up, down, alpha=wrapper.scaling[name])
        if (bias := wrapper.lora_B[name].bias) is not None:
            layer.bias = nn.Parameter(layer.bias + bias * wrapper.scaling[name], requires_grad=False)
    return weight


def _untie_adapted(model: Any, adapters: Sequence[str]) -> None:
    """An adapter changes only its own layer, so that layer needs a weight of its own."""
    holders = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    for wrapper in model.modules():
        if isinstance(wrapper, LoraLayer) and wrapper.r.keys() & adapters:
            weight: Any = getattr(base := wrapper.get_base_layer(), "weight", None)
            if holders[id(weight)] > 1:
                base.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
                if hasattr(getattr(model, "config", None), "tie_word_embeddings"):
                    model.config.tie_word_embeddings = False


def _is_outermost(name: str, module: nn.Module) -> bool:
    return isinstance(module, LoraLayer) and not name.endswith(".base_layer")


def _checked_adapters(peft_model: Any, adapters: Sequence[str] | None) -> list[str]:
    if not isinstance(peft_model, PeftModel):
        raise TypeError(
            f"merge takes a PeftModel, but it was given a {type(peft_model).__name__}. For a model without adapters, "
            "call bnb_core.dequantize"
        )
    names = (
        [adapters] if isinstance(adapters, str) else list(peft_model.active_adapters if adapters is None else adapters)
    )
    for name in names:
        check_choice("An adapter's name", name, peft_model.peft_config)
        config = peft_model.peft_config[name]
        if config.peft_type != PeftType.LORA or getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                f"The adapter {name!r} is not a LoRA that can be merged, so nothing was changed. Save it, load it "
                "onto bnb_core.dequantize(base_model), and call peft's merge_and_unload"
            )
    for key, layer in peft_model.named_modules():
        biased = isinstance(layer, LoraLayer) and any(getattr(layer, "lora_bias", {}).get(name) for name in names)
        if biased and layer.get_base_layer().bias is None:
            raise ValueError(
                f"{key} has no bias to take its adapter's lora_bias, and a saved model would lose a new one. Nothing "
                "was merged; keep the adapter beside the model"
            )
    for key, parameter in peft_model.named_parameters():
        if "lora_" in key and set(names) & set(key.split(".")) and not parameter.isfinite().all():
            raise ValueError(f"{key} is not finite, so nothing was merged. The training of this adapter diverged")
    return names


def _half_dtype(model: Any) -> torch.dtype:
    """peft casts the unquantized parameters to float32 for training, so theirs is only one of the clues."""
    clues = float_dtype(model), source_dtype(model), getattr(getattr(model, "config", None), "dtype", None)
    return next((dtype for dtype in clues if dtype in _HALVES), torch.bfloat16)


def _cast_parameters(model: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` would load them. Buffers, such as rotary frequencies, keep their precision."""
    lenient = getattr(model, "_keep_in_fp32_modules", None) if dtype is torch.float16 else None
    kept = [*(lenient or ()), *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    for key, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(matches(key, pattern) for pattern in kept):
            parameter.data = parameter.data.to(dtype)
    if hasattr(getattr(model, "config", None), "dtype"):
        model.config.dtype = dtype
