"""A module's hooks, which torch lets others add and remove, but not run or hand on."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as _module
from torch.utils.hooks import RemovableHandle


def has_call_hooks(module: nn.Module) -> bool:
    """Whether a hook of its own runs with its forward or its backward."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Its own hooks that run before or after its forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_hooks() -> bool:
    """Whether a hook runs with every module's forward or backward."""
    forward = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return bool(forward or _module._global_backward_hooks or _module._global_backward_pre_hooks)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether its parameters may be released once the model's forward has returned."""
    return getattr(module, "_is_fsdp_managed_module", False)


@contextmanager
def load_hooks_first(module: nn.Module, *arguments: Any) -> Iterator[None]:
    """Run the load pre-hooks with the arguments of `_load_from_state_dict`. Inside, torch does not run them again."""
    hooks = module._load_state_dict_pre_hooks
    for hook in hooks.values():
        hook(*arguments)
    module._load_state_dict_pre_hooks = OrderedDict()
    try:
        yield
    finally:
        module._load_state_dict_pre_hooks = hooks


def keep_load_hook(module: nn.Module, hook: Callable[..., None], wanted: bool) -> None:
    """Have a load pre-hook on `module` once, or not at all. Unlike a handle, this survives copying the module."""
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", None) is hook]:
        del hooks[key]
    if wanted:
        module._register_load_state_dict_pre_hook(hook, with_module=True)


def add_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Let `hook` edit the module's state dict in place. torch 2.4 has no public call for this."""
    handle: RemovableHandle = module._register_state_dict_hook(hook)
    return handle


def hand_over_hooks(old: nn.Module, new: nn.Module) -> None:
    """Give `new` the hooks of `old`, in the very dictionaries that their handles remove them from.

    `old` keeps copies, unless it has become a part of `new`, where they would run twice.
    """
    is_part = old in new.modules()
    for name, empty in vars(nn.Module()).items():
        if "hook" in name:
            vars(new)[name] = hooks = vars(old)[name]
            vars(old)[name] = empty if is_part else copy.copy(hooks)
    for key, hook in list(new._load_state_dict_pre_hooks.items()):
        if getattr(hook, "with_module", False):  # these remember their module instead of being passed it
            rebound: Any = copy.copy(hook)
            rebound.module = weakref.ref(new)
            new._load_state_dict_pre_hooks[key] = rebound
