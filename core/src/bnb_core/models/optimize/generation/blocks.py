"""Compiles a model's blocks for one token. Those of one class share a graph, for every length of the cache."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ...._torch.compiler import compiler_named
from ...._torch.decoding import CompiledStep, for_compiled_code, mark_dynamic
from ...._torch.versions import COMPILES_LAYERS
from .cache import FixedCache, Slot
from .fusion import fuse


class NotCompiledError(Exception):
    """A step was to be recorded, but one of its blocks needs compiling first."""


def _call(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A graph returns the result in a list, so that the caller can tell.
    return [type(block).forward(block, *args, **kwargs)] if is_compiling() else None


class Blocks:
    """The graphs of one model's blocks. torch.compile's guards choose one each time that a step is recorded."""

    def __init__(self, compiler: str | None) -> None:
        self._compiled = None
        if compiler is not None and COMPILES_LAYERS:
            self._compiled = CompiledStep(_call, fuse, compiler_named(compiler))
        self._absent = "compiler=None was passed" if compiler is None else "that needs torch 2.8"

    @property
    def graphs(self) -> int:
        return self._compiled.graphs if self._compiled else 0

    @property
    def obstacle(self) -> str | None:
        """Why no more graphs are compiled."""
        return self._compiled.failure if self._compiled else self._absent

    def run(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], cache: FixedCache, number: int | None,
        may_compile: bool,
    ) -> Any:  # fmt: skip
        """`number` is that of the block's layer in the cache, if it has just one."""
        if self._compiled and number is not None:
            slot = cache.slots[number]
            own_args = tuple(_argument(each, cache, slot) for each in args)
            own_kwargs = {name: _argument(each, cache, slot) for name, each in kwargs.items()}
            mark_dynamic(slot.keys, 2)
            mark_dynamic(slot.values, 2)
            with for_compiled_code():
                results = self._compiled.if_compiled(block, own_args, own_kwargs)
                if results is None and not self._compiled.failure:
                    if not may_compile:
                        raise NotCompiledError
                    results = self._compiled(block, own_args, own_kwargs)
            if results is not None:
                return results[0]
        return type(block).forward(block, *args, **kwargs)


def _argument(value: Any, cache: FixedCache, slot: Slot) -> Any:
    if isinstance(value, Tensor) and value.ndim == 4 and value.shape[3] == slot.keys.shape[2]:
        mark_dynamic(value, 3)  # a mask
    return slot if value is cache else value
