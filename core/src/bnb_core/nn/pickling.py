"""Pickles a layer, a weight or a `QuantState` by its name here, for when its class has another `__module__`."""

from typing import Any

from .. import nn
from ..functional.quant_state import QuantState


def new(name: str, *arguments: object) -> object:
    kind: Any = QuantState if name == QuantState.__name__ else vars(nn).get(name)
    if not isinstance(kind, type):
        raise ValueError(f"The file holds a {name}, which this bnb-core does not have; upgrade bnb-core")
    return kind.__new__(kind, *arguments)


def reduce_by_name(instance: Any) -> tuple[Any, ...]:
    make, arguments, *rest = instance.__reduce_ex__(2)
    # A weight is made by calling its class, and anything else by `copyreg.__newobj__(cls)`.
    return new, (type(instance).__name__, *(arguments if make is type(instance) else arguments[1:])), *rest
