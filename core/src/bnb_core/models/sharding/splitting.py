"""Follows a plan of styles, and replaces modules by their shares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ...nn import Experts4bit, Linear4bit
from ..dequantization import check_decodable, quantized_parts
from ..layer_search import generic_name
from ..records import update_records
from ..replacement import replace
from .layers import ParallelExperts4bit, ParallelGroupedLinear4bit, ParallelLinear4bit, share_of
from .share import Share

# transformers' names, with the options of `Share`. Its "columns" are those of the output, and so the weight's rows.
STYLES: dict[str, dict[str, Any]] = {
    "colwise": {},
    "packed_colwise": {"parts": 2},
    "colwise_gather_output": {"whole_ends": True},
    "colwise_rep": {"whole_ends": True},
    "rowwise": {"dim": 1},
    "rowwise_split_input": {"dim": 1, "whole_ends": True},
    "rowwise_rep": {"dim": 1, "whole_ends": True},
}
_DENSE_STYLES: dict[str, Any] = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
_SUMMED_GRADIENTS = "replicated_with_grad_allreduce"
# A module with one of these computes the same if it stays whole.
_OPTIONAL = "replicate", "embedding_rowwise", "embedding_colwise", "moe_tp_experts", "ep_router", "local_params"


def split(model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, str] | None) -> None:
    if mesh.ndim != 1:
        raise ValueError(f'The mesh must have one dimension, but it has {mesh.ndim}; pass a part, as in mesh["tp"]')
    check_decodable(model)
    names = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    if plan is None:
        plan = getattr(model, "tp_plan", None) or {}
    elif unused := plan.keys() - {*names, *map(generic_name, names)}:
        raise ValueError(f"No module is named {sorted(unused)}, so nothing was changed; see model.named_modules()")
    styles = {name: plan.get(name) or plan.get(generic_name(name)) for name in names}
    shares = {}
    for name, module in names.items():
        if not isinstance(module, Linear4bit | Experts4bit):
            _check_unquantized(name, module, styles[name], mesh)
        elif share := share_for(name, module, styles[name], mesh):
            shares[name] = share
            for layer in quantized_parts(module):
                if layer._weight_state() is None:
                    raise ValueError(f"{name} is not quantized yet, so nothing was changed; call .to(device) on it")
                share.check(name, layer.weight_shape, layer.quant_state.blocksize)
    if not shares and _DENSE_STYLES.keys().isdisjoint(styles.values()):
        raise ValueError(
            'The plan splits no layer of this model; pass one such as {"up": "colwise", "down": "rowwise"}'
        )
    for name in list(names):
        module, style = names.pop(name), styles[name]
        if share := shares.get(name):
            parts = quantized_parts(module)
            weights = [share_of(layer.weight, share) for layer in parts]
            replace(model, [name], {module: parallel_module(module, weights, share)})
            for layer in parts:
                layer.weight.module = None  # the cycle would keep the whole weight
        elif style in _DENSE_STYLES:
            parallelize_module(module, mesh, _DENSE_STYLES[style]())
            vars(module)["share"] = Share(mesh, **STYLES[style])  # for its adapters
        elif style == _SUMMED_GRADIENTS:
            module.register_forward_pre_hook(_summing_gradients(Share(mesh)))
    update_records(model)


def _summing_gradients(share: Share) -> Callable[[nn.Module, object], None]:
    """A module's hook, and not its parameters', since peft copies modules and users unfreeze parameters later."""

    def hook(module: nn.Module, inputs: object) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and "_summed" not in vars(parameter):
                vars(parameter)["_summed"] = parameter.register_hook(share.total)

    return hook


def share_for(name: str, module: nn.Module, style: str | None, mesh: DeviceMesh) -> Share | None:
    """How a linear layer, or a module of experts, is split in 4 bits. None if it stays whole."""
    if not hasattr(module, "weight"):
        if getattr(getattr(module, "activations", module), "has_post_expert_norm", False):
            raise ValueError(f"{name} has a norm after each expert, which cannot be spread over ranks; name it in skip")
        return Share(mesh)
    if style is None or style == "replicate":
        return None
    if style not in STYLES:
        raise ValueError(
            f"The plan gives {name} the style {style!r}, but a 4-bit layer takes one of {', '.join(STYLES)}. Change "
            "the plan, or name the layer in skip"
        )
    return Share(mesh, **STYLES[style])


def _check_unquantized(name: str, module: nn.Module, style: str | None, mesh: DeviceMesh) -> None:
    if style in (None, _SUMMED_GRADIENTS, *_OPTIONAL) or STYLES.get(style or "", {}).get("whole_ends"):
        return
    if style not in _DENSE_STYLES or type(module) is not nn.Linear:
        raise ValueError(
            f"{name} is a {type(module).__name__}, which cannot be split {style}, so nothing was changed. Only 4-bit "
            "and plain linear layers can; add adapters after sharding"
        )
    if (size := module.weight.shape[style == "rowwise"]) % mesh.size():
        raise ValueError(f"The {size} features of {name} cannot be split evenly among {mesh.size()} ranks")


def parallel_module(module: Any, weights: Sequence[Any], share: Share) -> nn.Module:
    """The replacement of a 4-bit linear layer or module of experts, given the results of `share_of`."""
    biases = [_whole(layer.bias) for layer in quantized_parts(module)]
    if isinstance(module, Experts4bit):
        up, down = (ParallelGroupedLinear4bit(each, share, bias) for each, bias in zip(weights, biases, strict=True))
        vars(module.activations).pop("forward", None)
        return ParallelExperts4bit(up, down, module.activations, module.compute_dtype)
    return ParallelLinear4bit(weights[0], share, biases[0], module.compute_dtype)


@torch.no_grad()
def _whole(bias: Any) -> Any:
    return nn.Parameter(bias.full_tensor(), bias.requires_grad) if isinstance(bias, DTensor) else bias
