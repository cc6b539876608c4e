"""Gives one module another forward, and leaves its class alone.

The forward is a bound method, so a deep copy gets its own, and a pickle holds only the name `forward`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_compiling

from ..._torch.hooks import has_call_hooks

F = TypeVar("F", bound=Callable[..., Any])
# What takes the calls of models and blocks while `generate` runs.
serving: ContextVar[Callable[..., Any] | None] = ContextVar("serving", default=None)


def without_gradients(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call that training's parts leave alone."""
    serve = None if is_compiling() else serving.get()
    return serve(module, args, kwargs) if serve else type(module).forward(module, *args, **kwargs)


def replacement(function: F) -> F:
    """Mark a function as a forward of ours."""
    function.__name__ = "forward"
    vars(function)["is_optimized"] = True
    return function


def installed(module: nn.Module) -> Any:
    """The function that `install` gave this module, or None."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return function if getattr(function, "is_optimized", False) else None


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else has replaced its forward, as accelerate's hooks do."""
    if "forward" not in module.__dict__:
        return False
    function = getattr(module.forward, "__func__", None)
    return function is not type(module).forward and not getattr(function, "is_optimized", False)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it does more than its class says."""
    return has_call_hooks(module) or has_foreign_forward(module)


def install(module: nn.Module, function: Callable[..., Any]) -> None:
    if not has_foreign_forward(module):
        module.forward = MethodType(function, module)
