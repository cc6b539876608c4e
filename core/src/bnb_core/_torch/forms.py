"""Quick work on many tensors at once: whether they have kept their forms, and telling autograd of a change."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

_VERSIONS_TAKE_LISTS = torch.__version__ >= "2.5"


def _describe(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [(type(t), t.dtype, t.device, t.shape, t.layout is torch.strided and t.stride()) for t in tensors]


def _guards(tensors: Sequence[Tensor]) -> Any:
    """torch.compile's comparison, which is private, and ten times quicker than `_describe`. None if it won't serve."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # It refuses a tensor that appears twice.
        return guards if guards.check(*tensors) else None
    except (AttributeError, TypeError):
        return None


def same_forms_as(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A test that passes only for tensors of these classes, dtypes, devices, shapes and strides.

    It keeps no tensor alive, and may fail for some that are alike.
    """
    if guards := _guards(tensors):
        count = len(tensors)
        return lambda others: len(others) == count and guards.check(*others)
    described = _describe(tensors)
    return lambda others: _describe(others) == described


def mark_changed(tensors: Sequence[Tensor]) -> None:
    """Let autograd learn that a kernel has written to these, as it does of any in-place operation."""
    if _VERSIONS_TAKE_LISTS:
        increment_version(tensors)
    else:
        for tensor in tensors:
            increment_version(tensor)
