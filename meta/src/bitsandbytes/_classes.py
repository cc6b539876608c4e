"""Gives the core's classes the `__module__` that they have in bitsandbytes, which clients know them by.

unsloth, for one, turns a 4-bit weight back into floats unless its layer comes from "bitsandbytes".
"""

import copyreg
from collections.abc import Iterable
from typing import Any

import torch

from bnb_core.nn import pickling


def rehome(classes: Iterable[type], module: str) -> None:
    """Change each class's `__module__`. Its instances are still pickled so that they open with the core alone."""
    for each in classes:
        # `torch.load(weights_only=True)` knows a class by its `__module__`, and files name it in the core's ways.
        # These two entries make only empty objects: filling one still takes the user's own entry for its class.
        torch.serialization.add_safe_globals([pickling.new, _under_present_name(each)])
        each.__module__ = module
        copyreg.pickle(each, pickling.reduce_by_name)


def _under_present_name(original: type[Any]) -> type:
    def new(_: type, *arguments: object) -> object:
        return original.__new__(original, *arguments)

    return type(original.__name__, (), {"__module__": original.__module__, "__new__": new})
