"""Finds the fastest candidate for the products of one shape."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.cuda.backend import CudaBackend
from ...backends.cuda.matmul4.launch import Form
from ...backends.cuda.matmul4.tuned import Candidate, name_of
from ...formats.sizes import ceil_div
from ..timing import Calls, Graphs, noise, preferred_dtype, weights4


class Heat(NamedTuple):
    """The best `entrants` of the heat before run `turns` times each, for about `seconds` at a turn."""

    entrants: int
    turns: int
    seconds: float


_FIRST, _LATER = Heat(96, 2, 80e-6), (Heat(8, 3, 250e-6), Heat(3, 5, 400e-6))
_MOST_CALLS = 128
_SETTING_UP = 1e-3  # the host's seconds for each entrant
# A gain below this is noise, and not worth other roundings than the default's.
_LEAST_GAIN = 1.005
# Two right results in bfloat16 differ by less than this share of the largest value.
_MOST_DIFFERENCE = 0.02


class Result(NamedTuple):
    """Times are seconds for one product."""

    winner: Candidate
    best: float
    default: float


class Race:
    """Random weights [n, k], and the timing of their products."""

    def __init__(self, backend: CudaBackend, n: int, k: int, blocksize: int = 64) -> None:
        self.backend, self.device = backend, torch.device("cuda", backend.gpu.index)
        self.dtype = preferred_dtype(self.device)
        self._weights = weights4(self.device, self.dtype, n, k, blocksize)
        self._next_weight, self._graphs = itertools.cycle(self._weights), Graphs(self.device)
        self.form = Form.of(self.dtype, self._weights[0])

    def input(self, m: int) -> Tensor:
        return noise(self.device, self.dtype, m, self.form.k)

    def run(self, m: int, seconds: float = math.inf) -> Result:
        """Candidates enter in the planner's order, for as long as about `seconds` allow."""
        x, start, launcher = self.input(m), time.perf_counter(), self.backend.matmul4
        default = launcher.default(self.form, m)
        usual = self.roughly(x, default)
        candidates = list(launcher.candidates(self.form, m))
        routes = [each for each in candidates if isinstance(each, str)]
        # Half of the time is for the later heats.
        affordable = (seconds / 2) / ((_FIRST.turns + 2) * max(usual, _FIRST.seconds) + _SETTING_UP)
        entrants = _distinct([*candidates[: int(min(max(affordable, 4), _FIRST.entrants))], *routes])
        times = self.seconds(x, entrants, _FIRST, usual)
        for heat in _LATER:
            if heat is not _LATER[-1] and time.perf_counter() - start > seconds:
                continue
            leaders = sorted(zip(times, range(len(times)), strict=True))[: heat.entrants]
            entrants = _distinct([default, *(entrants[index] for _, index in leaders)])
            times = self.seconds(x, entrants, heat, usual)
        best = min(times)
        if times[0] <= best * _LEAST_GAIN:
            return Result(default, times[0], times[0])
        winner = entrants[times.index(best)]
        self._check(x, winner)
        return Result(winner, best, times[0])

    def roughly(self, x: Tensor, candidate: Candidate) -> float:
        self._graphs.add(self._calls(x, candidate, 4))
        return self._graphs.seconds(1)[0]

    def seconds(self, x: Tensor, entrants: Sequence[Candidate], heat: Heat, usual: float) -> list[float]:
        """The time of each entrant. `usual` is roughly that of a good one."""
        # One turn of all entrants goes through all weights, so that none is still in the cache.
        count = max(min(math.ceil(heat.seconds / usual), _MOST_CALLS), ceil_div(len(self._weights), len(entrants)))
        for each in entrants:
            self._graphs.add(self._calls(x, each, count))
        return self._graphs.seconds(heat.turns)

    def _calls(self, x: Tensor, candidate: Candidate, count: int) -> Calls:
        prepare = CudaBackend(self.backend.gpu, candidate).prepare_matmul4
        return [partial(prepare(x, each), x, each, None, None) for each in itertools.islice(self._next_weight, count)]

    def _check(self, x: Tensor, winner: Candidate) -> None:
        weight = self._weights[0]
        result, expected = (
            CudaBackend(self.backend.gpu, each).prepare_matmul4(x, weight)(x, weight, None, None)
            for each in (winner, "gemm")
        )
        if not (result - expected).abs().max() <= _MOST_DIFFERENCE * expected.abs().max():
            raise ArithmeticError(
                f"{name_of(winner)} gives a wrong product of {len(x)} rows by {self.form.n}x{self.form.k}, so nothing "
                "was stored. Please report this, with the output of bnb-core doctor"
            )


def _distinct(candidates: Iterable[Candidate]) -> list[Candidate]:
    return list(dict.fromkeys(candidates))
