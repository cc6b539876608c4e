"""Moves the checkpoints of transformers and diffusers from around a block into its graph.

Both keep the function that checkpoints in one attribute, which they set anew whenever checkpointing is enabled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from .blocks import family_of, to_checkpoint

_ATTRIBUTE = "_gradient_checkpointing_func"
_OF_DIFFUSERS = "ModelMixin.enable_gradient_checkpointing.<locals>._gradient_checkpointing_func"


def adopt_checkpoint(module: nn.Module) -> None:
    """Take over the module's function, if it is torch's plain checkpoint. One of the user's stays around the block."""
    function: Any = vars(module).get(_ATTRIBUTE)
    is_torch = (
        isinstance(function, partial) and function.func is checkpoint and {*function.keywords} <= {"use_reentrant"}
    )
    if is_torch or getattr(function, "__qualname__", None) == _OF_DIFFUSERS:
        setattr(module, _ATTRIBUTE, partial(_checkpoint_within, function))


def _checkpoint_within(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    # diffusers passes the block, and transformers its `__call__`. Later versions checkpoint within `forward`.
    block = None if is_compiling() else getattr(getattr(function, "func", None), "__self__", function)
    calls_it = block is function or (block is not None and function.func.__name__ != "forward")
    if not (calls_it and isinstance(block, nn.Module) and family_of(block)):
        return original(function, *args, **kwargs)
    token = to_checkpoint.set(block)
    try:
        return function(*args, **kwargs)
    finally:
        to_checkpoint.reset(token)
