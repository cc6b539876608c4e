"""The table in GPU memory through which the optimizer kernels find many tensors."""

import struct
from array import array
from collections.abc import Mapping

import torch
from torch import Tensor

from ....formats.optimizer_step import Batch
from ....formats.sizes import ceil_div
from ....plugins.cuda.table.optim import CHUNK_SIZE as CHUNK_SIZE
from ....plugins.cuda.table.optim import ROW, THREADS, TYPE_CODES, WORDS_PER_WRITE
from ..runtime.gpu import TYPE_NAMES, Gpu

_WORD = 8
_ROW_WORDS = ROW.size // _WORD
# Where in a row each of its whole words is. They come first.
_PLACES = {field.name: place for place, field in enumerate(ROW.fields) if field.type in ("u64", "i64")}


class Table:
    """Describes `items` of a batch. Their forms are entered once, and their addresses at each upload."""

    def __init__(self, batch: Batch, items: range) -> None:
        self.items, self.chunks = items, 0
        rows = []
        layouts: list[int] = []

        def layout(tensor: Tensor) -> int:
            if tensor.is_contiguous():
                return 0
            position = len(items) * _ROW_WORDS + len(layouts)
            for size, stride in reversed(list(zip((0, *tensor.shape[1:]), tensor.stride(), strict=True))):
                layouts.extend((size, stride))
            return position

        for item in items:
            param = batch.params[item]
            self.chunks += ceil_div(param.numel(), CHUNK_SIZE)
            row = dict.fromkeys(_PLACES, 0) | {"n": param.numel(), "type": TYPE_CODES[TYPE_NAMES[param.dtype]]}
            row |= {"param_layout": layout(param), "grad_layout": layout(batch.grads[item])}
            rows.append(ROW.pack(**row, end_chunk=self.chunks, id=batch.noise_id(item)))
        self._words = array("q", b"".join(rows)) + array("q", layouts)

    def upload(self, gpu: Gpu, columns: Mapping[str, list[int]], device: torch.device) -> Tensor:
        """`columns` holds fields of a row, by name, for every item of the batch."""
        end, pack = len(self.items) * _ROW_WORDS, struct.Struct(f"{len(self.items)}q").pack
        for name, column in columns.items():
            self._words[_PLACES[name] : end : _ROW_WORDS] = array(
                "q", pack(*column[self.items.start : self.items.stop])
            )
        words, data = torch.empty(len(self._words), dtype=torch.int64, device=device), self._words.tobytes()
        write, address = gpu.kernel("optim_write"), words.data_ptr()
        for start in range(0, len(data), WORDS_PER_WRITE * _WORD):
            piece = data[start : start + WORDS_PER_WRITE * _WORD]
            write((1, 1, 1), THREADS, to=address + start, count=len(piece) // _WORD, words=piece)
        return words
