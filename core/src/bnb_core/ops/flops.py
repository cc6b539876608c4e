"""Tells torch's `FlopCounterMode` what the products cost.

Its module imports Triton, which is slow, and warns where there is none. So this waits until somebody else imports it.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import Tensor

_COUNTER = "torch.utils.flop_counter"
_waiting: list[object] = []


def _flops(x: Tensor, *args: Any, out_val: Tensor | tuple[Tensor, ...] | None, **kwargs: object) -> int:
    if out_val is None:  # an `.out` overload
        out_val = args[-1]
    return 2 * x.numel() * (out_val if isinstance(out_val, Tensor) else out_val[0]).shape[-1]


def count_as_product(operator: object) -> None:
    """`operator` multiplies its first argument by a matrix, and returns that first."""
    if counter := sys.modules.get(_COUNTER):
        counter.flop_registry[operator] = _flops  # torch 2.4's `register_flop_formula` has no effect
    else:
        _waiting.append(operator)


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _COUNTER or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            while _waiting:
                count_as_product(_waiting.pop())

        loader.exec_module = run_and_register
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _AfterImport())
