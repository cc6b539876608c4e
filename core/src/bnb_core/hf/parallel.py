"""Loads and saves a quantized model under transformers' tensor parallelism."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from .._torch.hooks import add_state_dict_hook
from ..models.layer_formats import FourBit
from ..models.layer_search import generic_name
from ..models.sharding.layers import whole
from ..models.sharding.splitting import share_for
from ..nn.module4 import Module4bit
from .placing import Placing


def load_in_shares(placing: Placing) -> RemovableHandle:
    """Have each weight arrive whole, to be quantized as one process would and only then cut.

    transformers makes the mesh and applies the plan after the quantizer has seen the model. It then learns how to
    read each tensor from the model's `state_dict`, so that is where this steps in.
    """
    model: Any = placing.model
    config = model.config.distributed_config
    if others := [kind for kind in ("ep", "dp", "fsdp", "pp") if (getattr(config, f"{kind}_size", None) or 1) > 1]:
        raise ValueError(
            f"A quantized model cannot be loaded with {others[0]}_size. Use tp_size alone, which also spreads the "
            "experts over the ranks, or call fully_shard on the loaded model"
        )
    shapes = {key: model.get_parameter(key).shape for key in placing.plan}

    def describe(module: nn.Module, state_dict: dict[str, Any], *rest: object) -> None:
        if not placing.shares:
            _find_shares(placing)
        for key in shapes.keys() & state_dict.keys():
            state_dict[key] = torch.empty(shapes[key], dtype=state_dict[key].dtype, device="meta")

    return add_state_dict_hook(model, describe)


def _find_shares(placing: Placing) -> None:
    model: Any = placing.model
    mesh = model._device_mesh["tp"] if model._device_mesh.ndim > 1 else model._device_mesh
    if "ep_router" in model.tp_plan.values() and not all(key.endswith(".weight") for key in placing.plan):
        raise ValueError("4-bit experts find their own tokens; remove the ep_router entries from the plan")
    for key, form in placing.plan.items():
        name = key.rpartition(".")[0]
        style = model.tp_plan.get(name) or model.tp_plan.get(generic_name(name))
        if share := share_for(name, model.get_submodule(name), style, mesh):
            if not isinstance(form, FourBit):
                raise ValueError(f"{name} is int8, but only 4-bit layers can be split among ranks; use 4 bits for it")
            weight = placing.weights.get(key)
            share.check(key, placing.shapes[key], form.blocksize if weight is None else weight.blocksize)
            placing.shares[name] = share


def gathered(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A sharded model's `state_dict` as one process would have it, in the host's memory. All ranks call this."""
    split = tuple(f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Module4bit))
    for key, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            tensors[key] = (whole(tensor) if key.startswith(split) else tensor.full_tensor()).cpu()
    return tensors
