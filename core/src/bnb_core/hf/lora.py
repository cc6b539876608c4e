"""LoRA adapters on 4-bit experts and on layers that are split among processes."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftConfig, PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn

from .._torch.sharding import is_sharded
from ..models.layer_search import expert_projections, find_experts, generic_name
from ..models.records import library_models
from ..nn import Experts4bit
from .lora_experts import ParamWrapper, stand_in

# What LoRA on a stack of experts cannot do, in peft as here, and the values that turn it off.
_OFF = {"lora_dropout": 0, "use_dora": False, "lora_bias": False, "fan_in_fan_out": False}


def get_peft_model(
    model: nn.Module, config: PeftConfig, experts: bool = True, *, adapter_name: str = "default", **options: Any
) -> Any:
    """`peft.get_peft_model`, with LoRA adapters on the model's fused `experts` too, be they quantized or not.

    They are saved as peft saves those of `target_parameters`. A `PeftModel` gets one more adapter.
    """
    config = copy.deepcopy(config)
    if experts and (stacks := _stack_names(model)):
        if not isinstance(config, LoraConfig):
            raise ValueError(f"Experts take only LoRA, not a {type(config).__name__}; pass experts=False")
        config.target_parameters = sorted({*(config.target_parameters or ()), *stacks})
    with _adaptable(model, config), _splits_hidden(model):
        if isinstance(model, PeftModel):
            model.add_adapter(adapter_name, config, **options)
        else:
            model = peft.get_peft_model(model, config, adapter_name, **options)
    _follow_shares(model, adapter_name)
    return model


def load_peft_model(model: nn.Module, name_or_path: Any, *, adapter_name: str = "default", **options: Any) -> Any:
    """`PeftModel.from_pretrained`, for adapters that may be on experts. A `PeftModel` gets one more adapter."""
    hub = {name: options[name] for name in ("subfolder", "revision", "cache_dir", "token") if name in options}
    config = options.pop("config", None) or PeftConfig.from_pretrained(name_or_path, **hub)
    config.inference_mode = not options.get("is_trainable", False)
    with _adaptable(model, config), _splits_hidden(model):
        if isinstance(model, PeftModel):
            model.add_adapter(adapter_name, config)
            model.load_adapter(name_or_path, adapter_name, **options)
        else:
            model = PeftModel.from_pretrained(model, name_or_path, adapter_name, config=config, **options)
    _follow_shares(model, adapter_name)
    return model


def _stack_names(model: nn.Module) -> set[str]:
    """Entries for `target_parameters`, which match the ends of names."""
    quantized = {name: module.activations for name, module in model.named_modules() if isinstance(module, Experts4bit)}
    dense = {names[0]: model.get_submodule(names[0]) for names in find_experts(model, [])}
    return {
        f"{name.replace('.base_layer', '').rpartition('.')[2]}.{stack}"
        for name, module in (quantized | dense).items()
        for stack in expert_projections(module)
    }


@contextmanager
def _adaptable(model: nn.Module, config: Any) -> Iterator[None]:
    """Let peft find the stacks of 4-bit experts under their old names, and have it wrap them in our layer."""
    modules = [module for module in model.modules() if isinstance(module, Experts4bit)]
    if not (modules and getattr(config, "target_parameters", None)):
        yield
        return
    if used := [name for name, off in _OFF.items() if getattr(config, name, off) != off]:
        raise ValueError(f"peft's layout for adapters on experts has no {used[0]}; turn it off, or pass experts=False")
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} needs the weights, which 4-bit experts never decode "
            "whole; use the default, or pass experts=False"
        )
    if any(module.up.weight.is_meta for module in modules):
        raise ValueError("The experts are on the meta device; load them before adding adapters")
    config._register_custom_module({Experts4bit: ParamWrapper})
    names = [(module, stack) for module in modules for stack in expert_projections(module.activations)]
    for module, stack in names:
        module.register_parameter(stack, nn.Parameter(stand_in(module, stack), requires_grad=False))
    try:
        yield
    finally:
        for module, stack in names:
            delattr(module, stack)


@contextmanager
def _splits_hidden(model: nn.Module) -> Iterator[None]:
    """Keep peft from splitting our layers' adapters by `tp_plan`. It goes by the weight's shape, which is packed."""
    hidden = []
    for each in library_models(model):
        plan = getattr(each, "tp_plan", None) or {}
        ours: dict[str, bool] = {}
        for name, module in each.named_modules():
            base = module.get_base_layer() if isinstance(module, LoraLayer) else module
            ours[generic_name(name)] = ours.get(generic_name(name), True) and hasattr(base, "share")
        if names := [name for name in plan if ours.get(name.rpartition(".")[0]) or ours.get(name)]:
            hidden.append((plan, {name: plan.pop(name) for name in names}))
    try:
        yield
    finally:
        for plan, entries in hidden:
            plan.update(entries)


def _follow_shares(model: nn.Module, adapter: str) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer) and adapter in layer.lora_A and hasattr(layer.get_base_layer(), "share"):
            _follow_share(name, layer, adapter)


@torch.no_grad()
def _follow_share(name: str, layer: Any, adapter: str) -> None:
    """Make the adapter of a split layer equal on all ranks, and have it compute with the same split."""
    from ..models.sharding.layers import ParallelAdapter

    base, sides = layer.get_base_layer(), (layer.lora_B, layer.lora_A)
    if adapter in layer.lora_variant:
        raise ValueError(f"{name} is split among processes, so it takes plain LoRA only, and no variant like DoRA")
    parameters = [each for side in sides for each in side[adapter].parameters()]
    for parameter in itertools.filterfalse(is_sharded, parameters):
        dist.broadcast(parameter.data, group=base.share.mesh.get_group(), group_src=0)
    # peft has split it already if its entry in the plan also covers layers that are not quantized.
    if isinstance(base, Experts4bit) or any(map(is_sharded, parameters)):
        return
    if (layer.out_features, layer.in_features) != (base.out_features, base.in_features):
        raise ValueError(f"peft cannot adapt {name}, which is split but not quantized; name it in exclude_modules")
    side = sides[base.share.dim]
    side[adapter] = ParallelAdapter(side[adapter], base.share).train(layer.training)
