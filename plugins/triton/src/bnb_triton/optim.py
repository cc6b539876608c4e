"""Launches an optimizer step, once for all the tensors of a dtype."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from bnb_core.backends.reference.optim import Step
from bnb_core.formats.optimizer_step import Addresses, Batch, Settings, log_beta
from bnb_core.formats.sizes import ceil_div

from .codec import EXACT, search_tables
from .kernels import optim
from .launcher import CannotCompile, Launcher, addresses
from .words import write

RULES = "Adam", "Lion"
_TILE = 1024
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_STREAMED = "size", "param", "grad", "state1", "state2"


class _Group:
    """Some items of a batch, and their table. Only the columns that have changed are written again."""

    def __init__(self, launch: Launcher, batch: Batch, items: list[int]) -> None:
        self._launch, self._items, self._dtype = launch, items, batch.params[items[0]].dtype
        sizes = [batch.params[item].numel() for item in items]
        ends = list(itertools.accumulate(ceil_div(size, _TILE) for size in sizes))
        self._fixed = {"end": ends, "size": sizes, "noise_id": list(map(batch.noise_id, items))}
        self._kept: tuple[object, Tensor, dict[str, list[int]]] | None = None

    def _upload(self, columns: dict[str, list[int]]) -> Tensor:
        launch, count = self._launch, len(self._items)
        # A graph writes a table of its own at every replay. Any other is ordered with its readers by one stream.
        stream, capturing = launch.stream(), launch.is_capturing()
        if self._kept and self._kept[0] == stream and not capturing:
            _, table, known = self._kept
        else:
            table = torch.zeros(len(optim.COLUMNS) * count, dtype=torch.int64, device=launch.device)
            known = dict.fromkeys(optim.COLUMNS, [0] * count)
            if not capturing:
                self._kept = stream, table, known
        for name, column in columns.items():
            if column != known[name]:
                write(launch, table, optim.COLUMNS.index(name) * count, column)
                known[name] = column
        return table

    def prepare(self, s: Settings, batch: Batch, whole: Addresses) -> Callable[[], None]:
        """Compiles all that the step needs, and returns what launches it."""
        launch, items, count = self._launch, self._items, len(self._items)
        columns = {name: [each[item] for item in items] for name, each in whole.items() if name in optim.COLUMNS}
        columns |= self._fixed
        table, searches, stride = self._upload(columns), None, 0
        if batch.eight_bit:
            shared = all(columns[key].count(columns[key][0]) == count for key in s.rule.book_keys)
            books = table[optim.COLUMNS.index("qmap1") * count :]
            searches = search_tables(launch, None, books, count, (1 if shared else count, s.rule.states))
            stride = 0 if shared else searches.stride(0)
        log1, log2 = (log_beta(beta) if s.bias_correction else -math.inf for beta in (s.beta1, s.beta2))
        numbers = (
            s.gradient_scale, s.coupled_decay, s.decoupled_decay, s.eps,
            s.beta1, 1 - s.beta1, log1, s.beta2, 1 - s.beta2, log2,
        )  # fmt: skip
        arguments = (
            table, count, searches, stride, *((s.lr, 0.0) if isinstance(s.lr, Tensor) else (None, float(s.lr))),
            min(batch.steps), *map(float, numbers), int(s.skip_zeros), (s.rounding_seed or 0) % 2**32,
        )  # fmt: skip
        bits = functools.reduce(operator.or_, itertools.chain(*(columns.get(name, ()) for name in _STREAMED)))
        step = launch.bind(
            optim.step, *arguments, ADAM=s.rule.name == "Adam", DTYPE=_DTYPES[self._dtype],
            AT_RANDOM=s.rounding_seed is not None and self._dtype is torch.bfloat16, ALIGNED=bits % 16 == 0, TILE=_TILE,
            **EXACT,
        )  # fmt: skip
        count_step = launch.bind(optim.count_step, table, count, num_warps=1) if batch.counters else None

        def run() -> None:
            if count_step:
                count_step((count, 1, 1), table.data_ptr(), count)
            if tiles := columns["end"][-1]:
                step((tiles, 1, 1), *addresses(arguments))

        return run


class TritonStep(Step):
    """A parameter or gradient that is not contiguous is copied for the step. Clipping is left to the reference."""

    def __init__(self, launch: Launcher, batch: Batch, give_up: Callable[[CannotCompile], None]) -> None:
        self._give_up = give_up
        kinds: dict[object, list[int]] = {}
        for item, param in enumerate(batch.params):
            kinds.setdefault((param.dtype, param.numel() % 16 == 0), []).append(item)
        self._groups = [_Group(launch, batch, items) for items in kinds.values()]
        self._strided = _strided(batch.params), _strided(batch.grads)

    @torch.no_grad()
    def __call__(self, settings: Settings, batch: Batch, addresses: Addresses) -> None:
        if settings.max_unorm > 0:
            return super().__call__(settings, batch, addresses)
        first = min(batch.steps)
        columns = {**addresses, "step_offset": [step - first for step in batch.steps]}
        params = {item: batch.params[item].contiguous() for item in self._strided[0]}
        grads = {item: batch.grads[item].contiguous() for item in self._strided[1]}
        for name, copies in ("param", params), ("grad", grads):
            columns[name] = list(columns[name])
            for item, copy in copies.items():
                columns[name][item] = copy.data_ptr()
        try:
            runs = [group.prepare(settings, batch, columns) for group in self._groups]
        except CannotCompile as error:
            self._give_up(error)
            return super().__call__(settings, batch, addresses)
        for run in runs:
            run()
        for item, copy in params.items():
            batch.params[item].copy_(copy)


def _strided(tensors: Sequence[Tensor]) -> list[int]:
    return [item for item, tensor in enumerate(tensors) if not tensor.is_contiguous()]
