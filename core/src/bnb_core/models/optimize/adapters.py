"""Runs peft's LoRA layers as `ops.lora`. Their state is read at each call, and whatever that cannot do is peft's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._torch.autocast import autocast_dtype
from ..._torch.dispatch import is_watched
from ..._torch.hooks import has_global_hooks
from ..._torch.private import plain_tensors
from ..._torch.versions import compiled_if_possible
from ...formats.projection import Projection
from ...nn import Linear4bit
from ...nn.quantized_module import QuantizedModule
from ...ops.checks import FLOATS
from ...ops.decoding import project
from ...ops.lora import flat_weight, lora_linear4
from .forwards import has_foreign_forward, install, installed, is_hooked, replacement, serving

# The classes whose forward this stands in for. They are named so that peft need not be imported.
_LORA = {("peft.tuners.lora.bnb", "Linear4bit.forward"), ("peft.tuners.lora.layer", "Linear.forward")}

torch.compiler.allow_in_graph(lora_linear4)


def is_adapter(module: nn.Module) -> bool:
    """Whether it is a layer of peft's, of any type, around a quantized one."""
    return isinstance(module._modules.get("base_layer"), QuantizedModule)


def _is_fusable(layer: Any) -> bool:
    forward = type(layer).forward
    return (forward.__module__, forward.__qualname__) in _LORA and type(layer.base_layer).forward is Linear4bit.forward


def fuse(module: nn.Module) -> None:
    """Give a LoRA layer the fused forward. Anything else stays as it is."""
    if is_adapter(module) and _is_fusable(module):
        install(module, _forward)


def obstacle(layer: Any) -> str | None:
    """Why a layer that `is_adapter` runs as peft wrote it, in its present state."""
    if not _is_fusable(layer):
        kind = f"{type(layer).__module__.removeprefix('peft.tuners.').partition('.')[0]}.{type(layer).__name__}"
        return f"it is a {kind} around a {type(layer.base_layer).__name__}, and only LoRA around Linear4bit is fused"
    if not installed(layer):
        return "something else has replaced its forward" if has_foreign_forward(layer) else "it was added later"
    return _obstacle_now(layer)


def _obstacle_now(layer: Any) -> str | None:
    if layer.disable_adapters or layer.merged:
        return "its adapters are disabled or merged"
    parts, variants = layer._modules, getattr(layer, "lora_variant", None)
    names = _active(layer)
    if not names:
        return "it has no active adapter"
    if is_hooked(parts["base_layer"]) or has_global_hooks():
        return "the quantized layer has hooks"
    for name in names:
        down, up = parts["lora_A"][name], parts["lora_B"][name]
        if variants is None or name in variants:
            return "its adapter is a variant of LoRA, such as DoRA"
        if type(down) is not nn.Linear or type(up) is not nn.Linear or is_hooked(down) or is_hooked(up):
            return "its adapter has hooks, or is wrapped"
        if down.bias is not None or up.bias is not None:
            return "its adapter has a bias"
        dropout = parts["lora_dropout"][name]
        if type(dropout) not in (nn.Identity, nn.Dropout) or is_hooked(dropout):
            return "its dropout has hooks, or is not torch's"
    return None


def _active(layer: Any) -> list[str]:
    downs = layer._modules["lora_A"]
    return [name for name in layer.active_adapters if name in downs]


def _dtype_for(base: Linear4bit, x: Tensor) -> torch.dtype | None:
    """The dtype that the base layer would compute in, if the adapter may be computed in it too."""
    if x.dtype not in FLOATS or x.shape[-1:] != (base.in_features,):
        return None
    if not base.compute_type_is_set and not is_compiling():
        base.set_compute_type(x)
        base.compute_type_is_set = True
    dtype, automatic = base.compute_dtype or x.dtype, autocast_dtype(x)
    if automatic is None:
        # peft then computes adapters in float32, and with no loss scaler their gradients would vanish in float16.
        return None if dtype is torch.float16 else dtype
    return automatic if dtype in (automatic, torch.float32) and x.dtype in (automatic, torch.float32) else None


def _drops(layer: Any) -> bool:
    for name, dropout in layer._modules["lora_dropout"].items():
        if type(dropout) is nn.Dropout and dropout.training and dropout.p and name in layer.active_adapters:
            return True
    return False


@replacement
@compiled_if_possible
def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    # A reentrant checkpoint runs its first pass without gradients, and must drop what its second does.
    if (torch.is_grad_enabled() or _drops(layer)) and not (args or kwargs):
        y = _fused(layer, x)
        if y is not None:
            return y
    elif not is_compiling() and serving.get() and not (args or kwargs) and (y := _for_prompt(layer, x)) is not None:
        return y
    return type(layer).forward(layer, x, *args, **kwargs)


def _for_prompt(layer: Any, x: Tensor) -> Tensor | None:
    """The host sets the pace of a short prompt in `generate`, and peft's forward would double its time."""
    if _obstacle_now(layer) or type(x) is not Tensor or is_watched() or autocast_dtype(x):
        return None
    parts, (name, *others) = layer._modules, _active(layer)
    base, down, up = parts["base_layer"], parts["lora_A"][name].weight, parts["lora_B"][name].weight
    if others or base.int8 or base.compute_dtype not in (None, x.dtype) or down.dtype is not up.dtype:
        return None
    packed = base.weight
    with plain_tensors():
        state = getattr(packed, "quant_state", None)
        if state is None or state.absmax.device != x.device or {type(down), type(up)} != {nn.Parameter}:
            return None
        return project(x, [Projection(state.weight(packed), base.bias, None, down, up, layer.scaling[name])])[0]


def _fused(layer: Any, x: Tensor) -> Tensor | None:
    if _obstacle_now(layer) or (not is_compiling() and (type(x) is not Tensor or is_watched())):
        return None
    parts = layer._modules
    base = parts["base_layer"]
    packed = base.weight
    state = getattr(packed, "quant_state", None) or base._state_beside_weight()
    with plain_tensors():
        if state is None or state.absmax.device != x.device:
            return None
    dtype = _dtype_for(base, x)
    if dtype is None:
        return None
    names = _active(layer)
    adapters = [(parts["lora_A"][name].weight, parts["lora_B"][name].weight, layer.scaling[name]) for name in names]
    dropped = [parts["lora_dropout"][name](x) for name in names] if _drops(layer) else None
    tensors, numbers = flat_weight(state.weight(packed), base.int8)
    return lora_linear4(x, dtype, [(tensors, numbers, base.bias, adapters)], dropped)[0]
