"""The table in GPU memory through which the optimizer kernels find many tensors."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats.optimizer_step import STATE_BLOCKSIZE, Batch, Rule
from ....formats.sizes import ceil_div
from ....plugins.cuda.table.optim import THREADS, WORDS_PER_WRITE
from ..runtime.gpu import Gpu

# Elements that a CTA takes at a time.
CHUNK_SIZE = 65536

# `Row` and `WITH_TYPE` in optim_tensors.cuh.
_ROW = struct.Struct("@q9Q5iI")
_TYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
_WORD = 8


class Table(NamedTuple):
    """Describes `items` of a batch. It holds their addresses, but does not keep them alive."""

    items: range
    chunks: int
    words: Tensor


def _addresses(rule: Rule, batch: Batch, item: int, kind: str, half_length: int) -> list[int]:
    """Where each of the rule's states starts among the tensors named `kind`, padded to three."""
    addresses = [0, 0, 0]
    if f"{kind}1" in batch.state:
        for slot, (number, half) in enumerate(rule.slots):
            tensor = batch.state[f"{kind}{number}"][item]
            addresses[slot] = tensor.data_ptr() + half * half_length * tensor.element_size()
    return addresses


def _upload(gpu: Gpu, data: bytes, like: Tensor) -> Tensor:
    words = like.new_empty(len(data) // _WORD, dtype=torch.int64)
    write = gpu.kernel("optim_write")
    for start in range(0, len(data), WORDS_PER_WRITE * _WORD):
        piece = data[start : start + WORDS_PER_WRITE * _WORD]
        write((1, 1, 1), THREADS, 0, words.data_ptr() + start, len(piece) // _WORD, piece)
    return words


def build_table(gpu: Gpu, rule: Rule, batch: Batch, items: range) -> Table:
    """Steps are stored relative to the batch's first, so the table lasts while they advance together."""
    rows = []
    layouts: list[int] = []

    def layout(tensor: Tensor) -> int:
        if tensor.is_contiguous():
            return 0
        position = len(items) * _ROW.size // _WORD + len(layouts)
        for size, stride in reversed(list(zip((0, *tensor.shape[1:]), tensor.stride(), strict=True))):
            layouts.extend((size, stride))
        return position

    chunks = 0
    for item in items:
        param = batch.params[item]
        count = param.numel()
        chunks += ceil_div(count, CHUNK_SIZE)
        rows.append(
            _ROW.pack(
                count,
                param.data_ptr(),
                *_addresses(rule, batch, item, "state", count),
                *_addresses(rule, batch, item, "absmax", ceil_div(count, STATE_BLOCKSIZE)),
                batch.state["unorm_vec"][item].data_ptr() if "unorm_vec" in batch.state else 0,
                batch.counters[item].data_ptr() if batch.counters else 0,
                chunks,
                _TYPE_CODES[param.dtype],
                layout(param),
                layout(batch.grads[item]),
                batch.steps[item] - batch.steps[0],
                batch.noise_id(item),
            )
        )
    data = b"".join(rows) + struct.pack(f"{len(layouts)}Q", *layouts)
    return Table(items, chunks, _upload(gpu, data, batch.state["state1"][0]))
