"""Remembers products that have passed their checks, since checking and planning outlast a small one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..backends.cuda.runtime.gpu import Gpu

_MOST_KEPT = 8192
_products: dict[tuple[object, ...], Callable[[Tensor], Any]] = {}


def key_of(gpu: Gpu, x: Tensor, operands: tuple[Tensor | None, ...], *settings: object) -> tuple[object, ...]:
    """Everything that the checks and the launch depend on, for a contiguous `x`. An address also tells the device."""
    facts = [t if t is None else (t.data_ptr(), t.numel(), t.dtype, t.is_contiguous()) for t in operands]
    return gpu, x.shape, x.dtype, x.data_ptr() % 16, *settings, *facts


recall: Callable[[tuple[object, ...]], Any] = _products.get


def remember(key: tuple[object, ...], product: Callable[[Tensor], Any], operands: tuple[Tensor | None, ...]) -> None:
    # A strided operand was copied for this call, and the copy does not last.
    if all(tensor is None or tensor.is_contiguous() for tensor in operands):
        if len(_products) >= _MOST_KEPT:
            _products.clear()
        _products[key] = product
