"""Compiles a model's repeated blocks. Those of one class share their graphs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from ..._torch.compiler import Compiled, compiler_named
from ..._torch.dispatch import has_saving_hooks, is_watched
from ..._torch.hooks import has_global_hooks
from ..._torch.versions import COMPILES_LAYERS
from ...nn.quantized_module import QuantizedModule
from . import adapters
from .cuda_graphs import Replays
from .forwards import installed, is_hooked, replacement, without_gradients
from .offload import Offloader
from .siblings import join_siblings

# The block whose next call is to checkpoint itself.
to_checkpoint: ContextVar[nn.Module | None] = ContextVar("to_checkpoint", default=None)
_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_VALUES = Tensor, nn.Parameter, type(None), bool, int, float, str, torch.dtype, torch.device


def find_blocks(module: nn.Module, owner: nn.Module | None = None) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The outermost items of lists that hold quantized layers, each after the module that has the list."""
    is_list = isinstance(module, _CONTAINERS)
    if owner is None or not is_list:
        owner = module
    counts = Counter(map(type, module.children()))
    for child in module.children():
        if isinstance(child, QuantizedModule) or adapters.is_adapter(child):
            continue
        # In a Sequential or a dictionary, a class that occurs once is a stage of the model, and may hold its blocks.
        is_item = isinstance(module, nn.ModuleList) or (is_list and counts[type(child)] > 1)
        if not is_item or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from find_blocks(child, owner)
        elif any(isinstance(each, QuantizedModule) for each in child.modules()):
            yield owner, child


def _call(forward: Any, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], checkpointed: bool) -> Any:
    if checkpointed:
        # Inside the graph, the backward recomputes only what it reads.
        return checkpoint(lambda *args: forward(block, *args, **kwargs), *args, use_reentrant=False)
    return forward(block, *args, **kwargs)


def _checkpoints_itself(block: nn.Module) -> bool:
    """Later versions of transformers checkpoint within a block's `forward`, and so within its graph."""
    return block.training and bool(vars(block).get("gradient_checkpointing"))


class Family:
    """The graphs that the blocks of one class share. `forward` is what those blocks are given."""

    def __init__(self, compiler: str | None, cuda_graphs: bool, offloader: Offloader | None) -> None:
        self.replays, self.offloader = Replays(), offloader
        replaying = self.replays.wrapping if cuda_graphs else None
        self._compiler = None if compiler is None else compiler_named(compiler, replaying)
        self._compiled: dict[bool, Compiled] = {}
        # Why the last call with gradients was not compiled.
        self.last_obstacle: str | None = None

        @replacement
        def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or is_compiling():
                return without_gradients(block, args, kwargs)
            checkpointed = to_checkpoint.get() is block
            to_checkpoint.set(None)
            self.last_obstacle = _obstacle_among((args, kwargs))
            run = _call if self.obstacle(block, adopt=True) or self.last_obstacle else self._runner()
            call = partial(run, type(block).forward, block, args, kwargs, checkpointed)
            recomputes = checkpointed or _checkpoints_itself(block)
            if self.offloader and recomputes and run is not _call and not has_saving_hooks():
                return self.offloader.call(call, [*args, *kwargs.values()])
            return call()

        vars(forward)["family"] = self
        self.forward = forward

    @property
    def graphs(self) -> int:
        return sum(each.graphs for each in self._compiled.values())

    @property
    def failure(self) -> str | None:
        return next((each.failure for each in self._compiled.values() if each.failure), None)

    def obstacle(self, block: nn.Module, adopt: bool = False) -> str | None:
        """Why no call of `block` is compiled. With `adopt`, adapters that were added since `optimize` are fused."""
        hooked, pending = has_global_hooks(), list(block._modules.values())
        while pending:  # graphs do not notice new hooks, so every call looks
            module = pending.pop()
            if module is not None:
                hooked = hooked or is_hooked(module)
                if parts := module._modules:
                    pending += parts.values()
                    if adopt and "base_layer" in parts and not installed(module):
                        adapters.fuse(module)
        if self._compiler is None:
            return "compiler=None was passed"
        if not COMPILES_LAYERS:
            return "that needs torch 2.8"
        return "a module in it has hooks, or runs a kernel from the hub" if hooked else None

    def _runner(self) -> Callable[..., Any]:
        # A checkpoint around the block needs the same graph in both passes, whatever sizes came in between.
        is_enclosed = has_saving_hooks()
        if is_enclosed not in self._compiled:
            self._compiled[is_enclosed] = Compiled(_call, self._compile, dynamic=is_enclosed or None)
        return self._compiled[is_enclosed]

    def _compile(self, traced: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        assert self._compiler is not None
        join_siblings(traced)
        return self._compiler(traced, inputs)


def family_of(block: nn.Module) -> Family | None:
    return getattr(installed(block), "family", None)


def _obstacle_among(arguments: Any) -> str | None:
    """An object such as a cache has a place for each block, so that each would need a graph of its own."""
    if is_watched():
        return "it ran under one of torch's modes or transforms"
    pending = [arguments]
    while pending:
        value = pending.pop()
        if type(value) in (tuple, list, dict):
            pending += value.values() if type(value) is dict else value
        elif type(value) not in _VALUES:
            advice = "; pass use_cache=False" if "Cache" in type(value).__name__ else ""
            return f"it was passed a {type(value).__name__}{advice}"
    return None
