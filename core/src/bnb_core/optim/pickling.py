"""Pickles an optimizer by its name in this package, for when its class has been given another `__module__`."""

from typing import Any

from torch.optim import Optimizer

from .. import optim


def blank(name: str) -> object:
    return object.__new__(getattr(optim, name))


def reduce_by_name(optimizer: Optimizer) -> tuple[Any, ...]:
    return blank, (type(optimizer).__name__,), optimizer.__getstate__()
