"""Launches an optimizer step for a batch of parameters."""

from array import array
from collections.abc import Iterator
from operator import attrgetter

import torch
from torch import Tensor

from ...._torch.forms import same_forms_as
from ....formats.optimizer_step import Batch, Settings, log_beta
from ....plugins.cuda.table.optim import CTAS_PER_MULTIPROCESSOR, TENSORS_PER_LAUNCH, THREADS
from ..runtime import paging
from ..runtime.gpu import Gpu
from ..runtime.launcher import address
from .table import CHUNK_SIZE, Table, build_table

# Paged state is fetched and updated about this many bytes at a time, so that it need not all fit at once.
_PAGED_BYTES_PER_LAUNCH = 256 << 20
# A CTA for 8-bit state first builds search tables, so it should get many chunks. Yet a few CTAs
# in turn for each place on the GPU even out the multiprocessors' speeds.
_WAVES = 4

_nbytes = attrgetter("nbytes")
# It is as distinct as `id`, which is ten times slower in a process with an audit hook.
_identity = object.__hash__


def _fingerprint(settings: Settings, batch: Batch) -> list[object]:
    """All that a plan and the checks before it depend on, but for the forms of parameters and gradients.

    This is most of a step's host time, so the loops are `map`s.
    """
    found: list[object] = [settings.rule, settings.rounding_seed is None, tuple(batch.state), batch.paged]
    steps, first = batch.steps, batch.steps[0]
    found += batch.group, batch.positions, steps.count(first) == len(steps) or [step - first for step in steps]
    found.append(list(map(Tensor.data_ptr, batch.params)))
    # The same object at the same address is the buffer that was checked.
    for tensors in (*batch.state.values(), batch.books, batch.counters):
        found += list(map(Tensor.data_ptr, tensors)), list(map(_identity, tensors))
    # A table is freed in the order of the stream that made it, and one made in a capture exists only on replay.
    capturing = torch.cuda.is_current_stream_capturing()
    return [*found, object() if capturing else torch.cuda.current_stream(batch.params[0].device)]


def _paged_state(batch: Batch, items: range) -> list[Tensor]:
    return [column[item] for item in items for column in batch.state.values() if paging.is_paged(column[item])]


def _split(batch: Batch) -> Iterator[range]:
    """The items of each launch."""
    start = paged_bytes = 0
    for stop in range(1, len(batch.params) + 1):
        if batch.paged:
            paged_bytes += sum(map(_nbytes, _paged_state(batch, range(stop - 1, stop))))
        if stop in (start + TENSORS_PER_LAUNCH, len(batch.params)) or paged_bytes >= _PAGED_BYTES_PER_LAUNCH:
            yield range(start, stop)
            start, paged_bytes = stop, 0


def _setting_arguments(s: Settings) -> tuple[float, ...]:
    """The arguments for the table's `SETTINGS`."""
    lr = (s.lr.data_ptr(), 0.0) if isinstance(s.lr, Tensor) else (0, s.lr)
    return (
        *(*lr, s.gradient_scale, s.coupled_decay, s.decoupled_decay),
        *(s.beta1, 1 - s.beta1, log_beta(s.beta1), s.beta2, 1 - s.beta2, log_beta(s.beta2), log_beta(s.beta3)),
        *(s.eps, s.dampening, s.alpha, s.t_alpha, s.t_beta3),
        *(s.nesterov, s.bias_correction, s.skip_zeros, s.rounding_seed is not None, s.rounding_seed or 0),
    )


class Plan:
    """Takes steps for any batch that it `fits`."""

    def __init__(self, gpu: Gpu, settings: Settings, batch: Batch) -> None:
        self._fingerprint = _fingerprint(settings, batch)
        self._same_forms = same_forms_as([*batch.params, *batch.grads])
        self._gpu = gpu
        self._launch = gpu.kernel(f"optim_{settings.rule.name}_{8 if batch.books else 32}")
        self._tables = [build_table(gpu, settings.rule, batch, items) for items in _split(batch)]

    def fits(self, settings: Settings, batch: Batch) -> bool:
        """Whether the batch is like the one that was checked, but for its gradients' addresses."""
        return self._same_forms([*batch.params, *batch.grads]) and _fingerprint(settings, batch) == self._fingerprint

    def __call__(self, settings: Settings, batch: Batch, grad_addresses: list[int], clips: Tensor | None) -> None:
        """`count_step` comes first. Without `clips`, one for each item, they are measured if the settings clip."""
        for table, grads in self._launches(batch, grad_addresses):
            if clips is not None:
                own: Tensor | None = clips[table.items.start :]
            else:
                own = self._clips(settings, batch, table, grads) if settings.max_unorm > 0 else None
            self._update(settings, batch, table, grads, 0, address(own))

    def count_step(self, batch: Batch) -> None:
        for table in self._tables if batch.counters else ():
            self._gpu.kernel("optim_count_step")((1, 1, 1), THREADS, 0, table.words.data_ptr(), len(table.items))

    def squares(self, settings: Settings, batch: Batch, grad_addresses: list[int]) -> Tensor:
        """A row for each item, with the squared norms of the parameter and of its direction."""
        unorms = batch.state["unorm_vec"]
        for unorm in unorms:
            unorm.zero_()  # no kernel runs for a table of empty shards
        for table, grads in self._launches(batch, grad_addresses):
            self._clips(settings, batch, table, grads)
        norms = torch.stack([torch.linalg.vector_norm(param, dtype=torch.float32) for param in batch.params])
        return torch.stack([norms.square(), torch.cat(list(unorms))], dim=1)

    def _launches(self, batch: Batch, grad_addresses: list[int]) -> Iterator[tuple[Table, bytes]]:
        """Each table that has work, with its gradients' addresses, once its state is on the way to the GPU."""
        for table in self._tables:
            if batch.paged:
                paging.prefetch(_paged_state(batch, table.items), self._gpu.index)
            if table.chunks:
                yield table, array("Q", grad_addresses[table.items.start : table.items.stop]).tobytes()

    def _update(self, settings: Settings, batch: Batch, table: Table, grads: bytes, partials: int, clips: int) -> None:
        books = [*map(Tensor.data_ptr, batch.books), 0, 0][:2]
        most_ctas = _WAVES * CTAS_PER_MULTIPROCESSOR * self._gpu.multiprocessors if batch.books else table.chunks
        grid = min(table.chunks, most_ctas), 1, 1
        work = table.words.data_ptr(), len(table.items), CHUNK_SIZE, batch.steps[0]
        self._launch(grid, THREADS, 0, *work, *books, partials, clips, grads, *_setting_arguments(settings))

    def _clips(self, settings: Settings, batch: Batch, table: Table, grads: bytes) -> Tensor:
        """Norms are summed in a fixed order, without atomics, so that a run repeats exactly."""
        partials = table.words.new_empty((table.chunks, THREADS // 32, 2), dtype=torch.float32)
        clips = partials.new_empty(len(table.items))
        self._update(settings.for_norm, batch, table, grads, partials.data_ptr(), 0)
        addresses = table.words.data_ptr(), partials.data_ptr(), clips.data_ptr()
        limits = settings.max_unorm, settings.clip_slack, settings.param_norm
        self._gpu.kernel("optim_clip")((len(table.items), 1, 1), THREADS, 0, *addresses, *limits)
        return clips
