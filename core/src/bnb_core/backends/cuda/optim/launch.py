"""Launches an optimizer step for a batch of parameters."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats.optimizer_step import Addresses, Batch, Settings, log_beta
from ....plugins.cuda.table.optim import CTAS_PER_MULTIPROCESSOR, TENSORS_PER_LAUNCH, THREADS
from ...reference.optim import Step, clips_from
from ..runtime import launcher, paging
from ..runtime.gpu import Gpu
from .table import Table

# Paged state is fetched and updated about this many bytes at a time, so that it need not all fit at once.
_PAGED_BYTES_PER_LAUNCH = 256 << 20
# A CTA for 8-bit state first builds search tables, so it should get many chunks. Yet a few CTAs
# in turn for each place on the GPU even out the multiprocessors' speeds.
_WAVES = 4


class _Part(NamedTuple):
    """What one launch updates."""

    table: Table
    rows: int  # the table's address
    grads: bytes


def _pageable(batch: Batch, items: range) -> list[Tensor]:
    return [batch.state[key][item] for item in items for key in ("state1", "state2") if key in batch.state]


def _split(batch: Batch) -> Iterator[range]:
    """The items of each launch."""
    start = paged_bytes = 0
    for stop in range(1, len(batch.params) + 1):
        if batch.paged:
            paged_bytes += sum(tensor.nbytes for tensor in _pageable(batch, range(stop - 1, stop)))
        if stop in (start + TENSORS_PER_LAUNCH, len(batch.params)) or paged_bytes >= _PAGED_BYTES_PER_LAUNCH:
            yield range(start, stop)
            start, paged_bytes = stop, 0


class Plan(Step):
    """A step by the kernels. It uploads its tables again only when a tensor other than a gradient has moved."""

    def __init__(self, gpu: Gpu, settings: Settings, batch: Batch) -> None:
        self._gpu = gpu
        self._launch = gpu.kernel(f"optim_{settings.rule.name}_{8 if batch.eight_bit else 32}")
        self._tables = [Table(batch, items) for items in _split(batch)]
        self._contents: object = None
        self._uploaded: list[Tensor] = []

    def __call__(self, settings: Settings, batch: Batch, addresses: Addresses) -> None:
        uploaded, grads = self._upload(batch, addresses), addresses["grad"]
        parts = [
            _Part(table, words.data_ptr(), array("Q", grads[table.items.start : table.items.stop]).tobytes())
            for table, words in zip(self._tables, uploaded, strict=True)
        ]
        for part in parts if batch.counters else ():
            self._gpu.kernel("optim_count_step")((1, 1, 1), THREADS, table=part.rows, count=len(part.table.items))
        whole = None
        if settings.max_unorm > 0 and batch.sum_over_shards is not None:
            whole = clips_from(settings, batch, self._squares(settings, batch, parts))
        for part in self._fetched(batch, parts):
            if whole is not None:
                clips: Tensor | None = whole[part.table.items.start :]
            else:
                clips = self._clips(settings, batch, part) if settings.max_unorm > 0 else None
            self._update(settings, batch, part, 0, launcher.address(clips))

    def _upload(self, batch: Batch, addresses: Addresses) -> list[Tensor]:
        columns = {name: column for name, column in addresses.items() if name != "grad"}
        # Steps are stored relative to the first, so the tables last while they advance together.
        steps, first = batch.steps, batch.steps[0]
        columns["step_offset"] = [0] * len(steps) if steps.count(first) == len(steps) else [n - first for n in steps]
        # A table is freed in the order of the stream that made it.
        contents = launcher.current_stream(self._gpu.index), columns
        capturing = torch.cuda.is_current_stream_capturing()
        if contents == self._contents and not capturing:
            return self._uploaded
        uploaded = [table.upload(self._gpu, columns, batch.params[0].device) for table in self._tables]
        # A graph writes its own at every replay. They must be freed while it is captured, or cudaMallocAsync aborts.
        if not capturing:
            self._contents, self._uploaded = contents, uploaded
        return uploaded

    def _fetched(self, batch: Batch, parts: list[_Part]) -> Iterator[_Part]:
        """Each part that has work, once its state is on the way to the GPU."""
        for part in parts:
            if batch.paged:
                paging.prefetch(list(filter(paging.is_paged, _pageable(batch, part.table.items))), self._gpu.index)
            if part.table.chunks:
                yield part

    def _update(self, s: Settings, batch: Batch, part: _Part, partials: int, clips: int) -> None:
        ctas = part.table.chunks
        if batch.eight_bit:
            ctas = min(ctas, _WAVES * CTAS_PER_MULTIPROCESSOR * self._gpu.multiprocessors)
        lr_pointer, lr = (s.lr.data_ptr(), 0.0) if isinstance(s.lr, Tensor) else (0, s.lr)
        self._launch(
            (ctas, 1, 1), THREADS, table=part.rows, count=len(part.table.items), step=batch.steps[0],
            partials=partials, clips=clips, grads=part.grads, lr_pointer=lr_pointer, lr=lr,
            gradient_scale=s.gradient_scale, coupled_decay=s.coupled_decay, decoupled_decay=s.decoupled_decay,
            beta1=s.beta1, gain1=1 - s.beta1, log_beta1=log_beta(s.beta1),
            beta2=s.beta2, gain2=1 - s.beta2, log_beta2=log_beta(s.beta2), log_beta3=log_beta(s.beta3),
            eps=s.eps, dampening=s.dampening, alpha=s.alpha, t_alpha=s.t_alpha, t_beta3=s.t_beta3,
            nesterov=s.nesterov, bias_correction=s.bias_correction, skip_zeros=s.skip_zeros,
            stochastic=s.rounding_seed is not None, seed=s.rounding_seed or 0,
        )  # fmt: skip

    def _clips(self, settings: Settings, batch: Batch, part: _Part) -> Tensor:
        """Norms are summed in a fixed order, without atomics, so that a run repeats exactly."""
        partials = batch.params[0].new_empty((part.table.chunks, THREADS // 32, 2), dtype=torch.float32)
        clips = partials.new_empty(len(part.table.items))
        self._update(settings.for_norm, batch, part, partials.data_ptr(), 0)
        self._gpu.kernel("optim_clip")(
            (len(part.table.items), 1, 1), THREADS, table=part.rows, partials=partials.data_ptr(),
            clips=clips.data_ptr(), max_unorm=settings.max_unorm, slack=settings.clip_slack,
            param_norm=settings.param_norm,
        )  # fmt: skip
        return clips

    def _squares(self, settings: Settings, batch: Batch, parts: list[_Part]) -> Tensor:
        """A row for each item, with the squared norms of the parameter and of its direction."""
        unorms = batch.state["unorm_vec"]
        for unorm in unorms:
            unorm.zero_()  # no kernel runs for a table of empty shards
        for part in self._fetched(batch, parts):
            self._clips(settings, batch, part)
        norms = torch.stack([torch.linalg.vector_norm(param, dtype=torch.float32) for param in batch.params])
        return torch.stack([norms.square(), torch.cat(list(unorms))], dim=1)
