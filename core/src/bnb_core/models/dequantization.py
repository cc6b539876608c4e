"""Turns the quantized modules of a model back into floating-point ones."""

from collections import defaultdict
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._torch.sharding import is_sharded
from ..nn import Experts4bit
from ..nn.module4 import Module4bit
from ..nn.parametrize import Bnb4bitParametrization
from ..nn.quantized_module import QuantizedModule
from ..ops import four_bit, int8
from ..ops.checks import FLOATS, check_choice
from .layer_search import expert_projections
from .offloading import reclaim
from .records import update_records
from .replacement import replace

M = TypeVar("M", bound=nn.Module)


def dequantize(model: M, dtype: torch.dtype | None = None) -> M:
    """Replace the quantized modules of `model` by the kind that they came from, in place, and return it.

    The weights hold the values that their codes stand for, in `dtype`. By default that is the dtype of the model's
    other parameters. If `model` is itself a quantized layer, use the result.
    """
    check_choice("dtype", dtype, (None, *FLOATS))
    check_decodable(model)
    dtype = dtype or float_dtype(model)
    for names in _holders(model):
        olds = list(dict.fromkeys(model.get_submodule(name) for name in names))
        weights = [decoded(layer, dtype) for layer in quantized_parts(olds[0])]
        model = cast(M, replace_by_dense(model, names, weights))
    for module in list(model.modules()):
        for name, chain in list(getattr(module, "parametrizations", {}).items()):
            if isinstance(chain[0], Bnb4bitParametrization):
                values = getattr(module, name).to(dtype)
                parametrize.remove_parametrizations(module, name, leave_parametrized=False)
                setattr(module, name, nn.Parameter(values))
    update_records(model)
    return model


def check_decodable(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if not isinstance(layer, QuantizedModule):
            continue
        if is_sharded(layer.weight) or hasattr(layer, "share"):
            raise ValueError(f"{name or 'The layer'} is sharded, so nothing was changed. Load the model in one process")
        if layer.weight.is_meta:
            raise ValueError(f"{name or 'The layer'} is on the meta device, so nothing was changed. Load it first")


def float_dtype(model: nn.Module) -> torch.dtype:
    """That of most of a model's unquantized parameters, or else what a weight was quantized from."""
    counts: dict[torch.dtype, int] = defaultdict(int)
    for parameter in model.parameters():
        if not hasattr(parameter, "quant_state") and parameter.dtype in FLOATS:
            counts[parameter.dtype] += parameter.numel()
    return max(counts, key=counts.__getitem__) if counts else source_dtype(model) or torch.float32


def source_dtype(model: nn.Module) -> torch.dtype | None:
    """What the first 4-bit weight was quantized from."""
    states = (getattr(module, "quant_state", None) for module in model.modules())
    return next((state.dtype for state in states if state is not None), None)


def quantized_parts(module: nn.Module) -> list[Any]:
    return [module.up, module.down] if isinstance(module, Experts4bit) else [module]


def decoded(layer: Any, dtype: torch.dtype) -> Tensor:
    """The weight of a quantized module, rounded once to `dtype`."""
    data: Tensor = layer.weight.detach()
    if isinstance(layer, Module4bit):
        state = layer._state_beside_weight()
        return data.to(dtype) if state is None else four_bit.dequantize(state.weight(data), dtype, None)
    if data.is_floating_point():
        return data.to(dtype)
    return int8.int8_dequantize(data, layer._scales_beside(layer.weight), dtype)


def _holders(model: nn.Module) -> list[list[str]]:
    """For each quantized weight or module of experts, the names of all that hold it."""
    groups: dict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts4bit):
            groups[id(module)].append(name)
        elif isinstance(module, QuantizedModule) and isinstance(module, nn.Linear | nn.Embedding):
            groups[id(module.weight)].append(name)
    return list(groups.values())


def replace_by_dense(model: nn.Module, names: list[str], weights: list[Tensor]) -> nn.Module:
    """Replace the quantized modules at `names`, which share their weights, by ones that hold `weights`."""
    olds = list(dict.fromkeys(model.get_submodule(name) for name in names))
    placements = [reclaim(old) for old in olds]
    if isinstance(olds[0], Experts4bit):
        news = [_dense_experts(olds[0], weights)]
    else:
        transposed = getattr(olds[0], "source_cls", nn.Linear) is not nn.Linear
        weight = nn.Parameter(weights[0].t().contiguous() if transposed else weights[0])
        news = [_dense_layer(old, weight) for old in olds]
    for old, new, placement in zip(olds, news, placements, strict=True):
        for part in quantized_parts(old):
            # A weight refers to its layer, and the cycle would keep the memory of both.
            if vars(part.weight).get("module") is part:
                part.weight.module = None
        if placement:
            placement.apply(new)
    return replace(model, names, dict(zip(olds, news, strict=True)))


def _dense_layer(old: Any, weight: nn.Parameter) -> nn.Module:
    new: nn.Module
    with torch.device("meta"):
        if isinstance(old, nn.Embedding):
            new = nn.Embedding(old.num_embeddings, old.embedding_dim, old.padding_idx)
        else:
            # Conv1D takes its two sizes in the order of its weight's columns and rows, as Linear does.
            new = getattr(old, "source_cls", nn.Linear)(weight.shape[1], weight.shape[0])
            new.register_parameter("bias", _bias(old, weight.dtype))
    new.register_parameter("weight", weight)
    return new


def _dense_experts(old: Experts4bit, stacks: list[Tensor]) -> nn.Module:
    new = old._modules.pop("activations")
    assert new is not None
    for name, stack, layer in zip(expert_projections(new), stacks, quantized_parts(old), strict=True):
        new.register_parameter(name, nn.Parameter(stack.mT.contiguous() if new.is_transposed else stack))
        if layer.bias is not None:
            new.register_parameter(f"{name}_bias", _bias(layer, stack.dtype))
    return new


def _bias(layer: Any, dtype: torch.dtype) -> nn.Parameter | None:
    bias: nn.Parameter | None = layer.bias
    return bias if bias is None or bias.dtype is dtype else nn.Parameter(bias.detach().to(dtype), bias.requires_grad)
