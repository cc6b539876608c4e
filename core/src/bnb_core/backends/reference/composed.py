"""Products that are built on a backend's simpler operations, so that a backend which speeds those up gains these."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._torch.autocast import without_autocast
from ..._torch.grouped import grouped_mm, has_grouped_mm
from ...formats.weight4 import Epilogue, Weight4
from ...formats.weight8 import Weight8

if TYPE_CHECKING:
    from ..backend import Backend, Product

# What is decoded at once is at most this large, and this part of a stack, but at least one expert.
_CHUNK_BYTES = 256 << 20
_FEWEST_CHUNKS = 4


def transposed_product(
    backend: Backend, x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None
) -> Tensor:
    dense = backend.new_empty(x, weight.shape, x.dtype)
    backend.dequantize_4bit(weight, dense)
    with without_autocast(x):
        out = x @ dense
    return out if epilogue is None else out.add_(epilogue.bias.detach().view(-1).to(x.dtype))


def rotated_product(
    backend: Backend, transposed: bool, otherwise: Product,
    x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None,
) -> Tensor:  # fmt: skip
    """On int8 tensor cores if the backend `rotates` this many rows."""
    leading = x.shape[:-1]
    if not backend.rotates(m := math.prod(leading), weight):
        return otherwise(x, weight, starts, epilogue)
    rows, bias = backend.rotate_input(x.view(m, -1)), epilogue and epilogue.bias
    y = backend.rotated_product(rows, backend.rotate_4bit(weight, transposed), bias, x.dtype, None)
    # Autograd forbids changing a view in place when a custom function returned it.
    return y.view(*leading, -1).detach()


def by_expert(
    backend: Backend, transposed: bool, x: Tensor, stack: Weight4, starts: Tensor | None, epilogue: Epilogue | None
) -> Tensor:
    """One product for each expert that has rows, or for several at a time. This waits for the device."""
    assert starts is not None
    bounds = [0, *starts.view(-1).tolist(), len(x)]
    if bounds != sorted(bounds):
        raise ValueError(f"starts must ascend from 0 to the input's {len(x)} rows, but it is {bounds[1:-1]}")
    x, shape = x.detach(), stack.shape[1:]
    out = x.new_empty(len(x), shape[transposed])
    # A GPU would spend its time waiting for so many launches.
    if transposed and not x.is_cpu and x.dtype is torch.bfloat16 and has_grouped_mm(x, tuple(stack.shape)):
        return transposed_by_chunk(backend, x, stack, bounds, out)
    for expert, (first, end) in enumerate(itertools.pairwise(bounds)):
        if first < end:
            rows, weight = x[first:end], stack.slice(0, expert, expert + 1)._replace(shape=shape)
            out[first:end] = backend.prepare_matmul4(rows, weight, transposed=transposed)(rows, weight, None, None)
    return out


def transposed_by_chunk(backend: Backend, x: Tensor, stack: Weight4, bounds: list[int], out: Tensor) -> Tensor:
    """Decodes a few experts at a time for torch's grouped GEMM. Expert e has rows `bounds[e]` to `bounds[e + 1]`."""
    count, n, k = stack.shape
    size = max(1, min(count // _FEWEST_CHUNKS, _CHUNK_BYTES // (n * k * x.itemsize)))
    x = x.clone() if x.data_ptr() % 16 else x  # which torch's grouped GEMM refuses
    dense = x.new_empty(size, n, k)
    ends = torch.tensor([bounds[e + 1] - bounds[e - e % size] for e in range(count)], dtype=torch.int32).to(x.device)
    for chunk in range(0, count, size):
        if used := [e for e in range(chunk, min(chunk + size, count)) if bounds[e] < bounds[e + 1]]:
            first, end = used[0], used[-1] + 1
            backend.dequantize_4bit(stack.slice(0, first, end), dense[: end - first])
            rows = slice(bounds[first], bounds[end])
            out[rows] = grouped_mm(x[rows], dense[: end - first], ends[first:end])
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
