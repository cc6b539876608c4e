"""The operators that look up rows of a quantized table, as `torch.nn.functional.embedding` does.

As there, an index outside the table is an `IndexError` on a CPU and a device-side assertion on a GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends import backend_for
from ..formats.scales import Scales
from ..formats.weight4 import Weight4
from ..formats.weight8 import Weight8
from .checks import FLOATS, check_choice, checked, checked_weight
from .library import operator


def rows_4bit(rows: Tensor, weight: Weight4, dtype: torch.dtype) -> Tensor:
    """These `rows` of a table that has no codebook of its own."""
    return gather_4bit(rows, weight.packed, list(weight.shape), weight.quant_type, dtype, *weight.scales)


def _new_result(rows: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    check_choice("The dtype of the indices", rows.dtype, (torch.int64, torch.int32))
    check_choice("The result's dtype", dtype, FLOATS)
    if len(shape) != 2 or min(shape) < 0:
        raise ValueError(f"The table must be (num_embeddings, embedding_dim), but its shape is {tuple(shape)}")
    return rows.new_empty((*rows.shape, shape[1]), dtype=dtype)


def _checked_rows(rows: Tensor, n: int) -> Tensor:
    """On other devices, looking at the indices would wait for them."""
    if rows.is_cpu:
        for index in map(int, rows.aminmax()):
            if not 0 <= index < n:
                raise IndexError(f"Index {index} is out of range for a table of {n} rows")
    return rows.contiguous()


def _fake_4bit(
    rows: Tensor, A: Tensor, shape: Sequence[int], quant_type: str, dtype: torch.dtype, *scales: object
) -> Tensor:
    return _new_result(rows, shape, dtype)


@operator(
    "gather_4bit(Tensor rows, Tensor A, int[] shape, str quant_type, ScalarType dtype, int blocksize, Tensor absmax, "
    "Tensor? codes, Tensor? book, Tensor? offset, int group) -> Tensor",
    _fake_4bit,
    rowwise=True,
)
def gather_4bit(
    rows: Tensor, A: Tensor, shape: Sequence[int], quant_type: str, dtype: torch.dtype,
    blocksize: int, absmax: Tensor, codes: Tensor | None, book: Tensor | None, offset: Tensor | None, group: int,
) -> Tensor:  # fmt: skip
    """These `rows` of the packed table `A`. The last six arguments are its `Scales`."""
    out = _new_result(rows, shape, dtype)
    weight = checked_weight(
        Weight4(A, Scales(blocksize, absmax, codes, book, offset, group), shape, quant_type), rows.device
    )
    if out.numel():
        backend_for(rows).gather_4bit(_checked_rows(rows, shape[0]), weight, out)
    return out


@operator(
    "gather_int8(Tensor rows, Tensor A, Tensor stats, ScalarType dtype) -> Tensor",
    lambda rows, A, stats, dtype: _new_result(rows, A.shape, dtype),
    rowwise=True,
)
def gather_int8(rows: Tensor, A: Tensor, stats: Tensor, dtype: torch.dtype) -> Tensor:
    """These `rows` of the int8 table `A`, whose row scales are `stats`."""
    out = _new_result(rows, A.shape, dtype)
    device, n = rows.device, A.shape[0]
    codes = checked("The table", A, torch.int8, A.numel(), device)
    weight = Weight8(codes, checked("The table's scales (SCB)", stats, torch.float32, n, device))
    if out.numel():
        backend_for(rows).gather_int8(_checked_rows(rows, n), weight, out)
    return out
