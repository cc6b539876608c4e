"""Products that are built on a backend's simpler operations, so that a backend which speeds those up gains these."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from torch import Tensor

from ..._torch.autocast import without_autocast
from ...formats.weight4 import Epilogue, Weight4
from ...formats.weight8 import Weight8

if TYPE_CHECKING:
    from ..backend import Backend


def transposed_product(
    backend: Backend, x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None
) -> Tensor:
    dense = backend.new_empty(x, weight.shape, x.dtype)
    backend.dequantize_4bit(weight, dense)
    with without_autocast(x):
        out = x @ dense
    return out if epilogue is None else out.add_(epilogue.bias.detach().view(-1).to(x.dtype))


def by_expert(
    backend: Backend, transposed: bool, x: Tensor, stack: Weight4, starts: Tensor | None, epilogue: Epilogue | None
) -> Tensor:
    """One product for each expert that has rows. This waits for the device."""
    assert starts is not None
    bounds = [0, *starts.view(-1).tolist(), len(x)]
    if bounds != sorted(bounds):
        raise ValueError(f"starts must ascend from 0 to the input's {len(x)} rows, but it is {bounds[1:-1]}")
    x, shape = x.detach(), stack.shape[1:]
    out = x.new_empty(len(x), shape[transposed])
    for expert, (first, end) in enumerate(itertools.pairwise(bounds)):
        if first < end:
            rows, weight = x[first:end], stack.slice(0, expert, expert + 1)._replace(shape=shape)
            out[first:end] = backend.prepare_matmul4(rows, weight, transposed=transposed)(rows, weight, None, None)
    return out


def int8_product(
    backend: Backend, threshold: float, x: Tensor, weight: Weight8, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    rows = x.view(math.prod(x.shape[:-1]), x.shape[-1])
    codes, scales, columns = backend.quantize_rows(rows, threshold)
    bias = None if bias is None else bias.view(-1).to(x.dtype)
    weight = Weight8(weight.codes, weight.scales.view(-1))
    y = backend.scaled_product(Weight8(codes, scales), weight, bias, x.dtype, rows, columns)
    # Autograd forbids changing a view in place when a custom function returned it.
    return y.view(*x.shape[:-1], len(weight.codes)).detach(), columns
