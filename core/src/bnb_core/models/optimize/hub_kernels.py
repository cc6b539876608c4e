"""Turns off the kernels that transformers fetches from the hub, where compiled blocks do their work.

On a GPU it gives them to norms and activations as another `forward`, while loading and again at `train` and `eval`.
A block with such a module would be neither compiled nor recorded.
"""

import re
from typing import Any

from torch import nn

from .forwards import has_foreign_forward

# Layers that compiled code does as well, by the names under which transformers looks their kernels up.
_FUSED = re.compile("norm|gelu|silu|rotary|router|conv1d", re.IGNORECASE)


def turn_off(model: Any) -> None:
    """They stay with a `kernel_config`, or if the model has a scan or the like, which is far slower without."""
    is_default = hasattr(type(model), "reset_kernels") and model.use_kernels and model.kernel_config is None
    if is_default and all(map(_can_do_without, model.modules())):
        model.reset_kernels()


def _can_do_without(module: nn.Module) -> bool:
    layers = module, *vars(module).get("_kernel_funcs", {}).values()
    names = [name for each in layers if (name := getattr(type(each), "kernel_layer_name", None))]
    return all(map(_FUSED.search, names)) and not _has_users_forward(module)


def _has_users_forward(module: nn.Module) -> bool:
    """One that `reset_kernels` would remove too. A kernel's is the method of another class."""
    if not (hasattr(type(module), "kernel_layer_name") and has_foreign_forward(module)):
        return False
    function = getattr(module.forward, "__func__", None)
    return not ("_kernel_repo" in vars(module) and getattr(function, "__qualname__", "").endswith(".forward"))
