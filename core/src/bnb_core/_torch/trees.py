"""The tensors inside nested tuples, lists, dictionaries and the classes that torch has been told about."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.utils import _pytree

T = TypeVar("T")


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: T) -> T:
    """A copy of `tree` with `function` applied to each tensor. Other objects are shared."""
    return cast(T, _pytree.tree_map_only(Tensor, function, tree))
