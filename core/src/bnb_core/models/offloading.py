"""Takes a module over from accelerate, whose hooks know the names, shapes and dtypes of its old weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than accelerate's placement has replaced the module's `forward`."""
    if (hooks := _hooks(module)) and all(hasattr(hook, "weights_map") for hook in hooks):
        return getattr(module._old_forward, "__func__", None) is not type(module).forward
    return "forward" in vars(module)


def is_dispatched(model: nn.Module) -> bool:
    return any(map(_hooks, model.modules()))


def check_offloaded_by_layer(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if any(getattr(hook, "offload", False) and hook.place_submodules for hook in _hooks(module)):
            raise ValueError(
                f"accelerate offloads {name or 'the model'} in one piece, so its layers cannot be replaced. Convert "
                "the model before offloading it, or leave preload_module_classes out"
            )


class Placement(NamedTuple):
    """Where a module computes. An offloaded one keeps its parameters in the host's memory between calls."""

    device: torch.device
    offloaded: bool

    def apply(self, module: nn.Module) -> None:
        """Place a module that has taken the place of the one that this came from."""
        for part in module.modules():
            if (part is module or part._parameters) and not _hooks(part):
                if any(parameter is not None for parameter in part._parameters.values()):
                    part._apply(lambda tensor: tensor.to("cpu" if self.offloaded else self.device), recurse=False)
                if self.device.type != "cpu":
                    visit = _Visit(self)
                    part.register_forward_pre_hook(visit.begin)
                    part.register_forward_hook(visit.end, always_call=True)


class _Visit:
    """Brings a call's inputs, and an offloaded module's parameters, to the device."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.kept: dict[str, Any] = {}

    def begin(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        device = self.placement.device
        if self.placement.offloaded:
            self.kept = {name: each for name, each in module._parameters.items() if each is not None}
            module._parameters.update({name: each.to(device) for name, each in self.kept.items()})
        return tuple(each.to(device) if isinstance(each, Tensor) else each for each in inputs)

    def end(self, module: Any, inputs: object, output: object) -> None:
        kept, self.kept = self.kept, {}
        module._parameters.update(kept)
        if kept and hasattr(module, "_sync_with_weight"):
            module._sync_with_weight()


def reclaim(module: nn.Module) -> Placement | None:
    """Remove accelerate's hook from a module, and give it the parameters that the hook kept for it."""
    placement = None
    for hook in _hooks(module):
        if hook.execution_device is not None:
            placement = Placement(torch.device(hook.execution_device), hook.offload)
        for name, parameter in list(module.named_parameters(recurse=False)) if hook.offload else ():
            if parameter.is_meta and _store(hook)[1] + name in _store(hook)[0]:
                data = hook.weights_map[name].to("cpu", parameter.dtype)
                module._parameters[name] = nn.Parameter(data, parameter.requires_grad)
                store, prefix = _store(hook)
                if isinstance(in_memory := getattr(store, "state_dict", store), dict):
                    in_memory.pop(prefix + name, None)
    if _hooks(module):
        for name in "_hf_hook", "_old_forward", "forward":
            del vars(module)[name]
    return placement


def _store(hook: Any) -> tuple[Any, str]:
    """The mapping that holds the whole model's offloaded tensors, and the prefix of this module's."""
    store, prefix = hook.weights_map, ""
    while hasattr(store, "dataset"):
        store, prefix = store.dataset, store.prefix + prefix
    return store, prefix
