"""The operators that look up rows of a quantized table, as `torch.nn.functional.embedding` does.

As there, an index outside the table is an `IndexError` on a CPU and a device-side assertion on a GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.cuda import gather as kernels
from ..backends.cuda.runtime.gpu import gpu_for
from ..backends.reference import gather as reference
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.scales import Scales
from .checks import FLOATS, check_choice, check_memory, checked, checked_packed, checked_scales, element_count
from .library import operator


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
)
def gather_4bit(
    rows: Tensor, A: Tensor, shape: Sequence[int], quant_type: str, dtype: torch.dtype,
    blocksize: int, absmax: Tensor, codes: Tensor | None, book: Tensor | None, offset: Tensor | None, group: int,
) -> Tensor:  # fmt: skip
    """These `rows` of the packed table `A`. The last six arguments are its `Scales`."""
    out = _new_result(rows, shape, dtype)
    check_choice("quant_type", quant_type, FOUR_BIT_TYPES)
    count, device, n = element_count("shape", shape), rows.device, shape[0]
    packed = checked_packed(A, count, device)
    check_memory("The table", packed)
    scales = checked_scales(Scales(blocksize, absmax, codes, book, offset, group), count, device)
    if not out.numel():
        return out
    if gpu := gpu_for(rows):
        kernels.gather_4bit(gpu, _checked_rows(rows, n), packed, scales, quant_type, n, out)
    else:
        reference.gather_4bit(_checked_rows(rows, n), packed, scales, quant_type, n, out)
    return out


@operator(
    "gather_int8(Tensor rows, Tensor A, Tensor stats, ScalarType dtype) -> Tensor",
    lambda rows, A, stats, dtype: _new_result(rows, A.shape, dtype),
)
def gather_int8(rows: Tensor, A: Tensor, stats: Tensor, dtype: torch.dtype) -> Tensor:
    """These `rows` of the int8 table `A`, whose row scales are `stats`."""
    out = _new_result(rows, A.shape, dtype)
    device, n = rows.device, A.shape[0]
    codes = checked("The table", A, torch.int8, A.numel(), device)
    check_memory("The table", codes)
    scales = checked("The table's scales (SCB)", stats, torch.float32, n, device)
    if not out.numel():
        return out
    if gpu := gpu_for(rows):
        kernels.gather_int8(gpu, _checked_rows(rows, n), codes, scales, n, out)
    else:
        reference.gather_int8(_checked_rows(rows, n), codes, scales, n, out)
    return out
