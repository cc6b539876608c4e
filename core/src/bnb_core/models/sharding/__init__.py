"""Splits the 4-bit layers of a model among processes.

The modules in here import `DTensor`, which is slow to import and which old versions of torch lack.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from ..._torch.versions import SPLITS_LAYERS

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

M = TypeVar("M", bound=nn.Module)


def shard(model: M, mesh: DeviceMesh, plan: Mapping[str, str] | None = None) -> M:
    """Keep only this process's share of a quantized model, in place, and return the model.

    `plan` maps modules' names, with `*` for any number, to transformers' styles, such as "colwise" and "rowwise". It
    defaults to `model.tp_plan`. 4-bit experts are always spread over the ranks. Every rank of the one-dimensional
    `mesh` must pass the same model, and later the same inputs.
    """
    if not SPLITS_LAYERS:
        raise ImportError("Tensor parallelism needs torch 2.6 or later; upgrade it")
    from .splitting import split

    split(model, mesh, plan)
    return model
