"""Chooses the plan of a 4-bit product for each number of tokens."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4 import HOPPER, PORTABLE, TURING
from .cost import estimates, loses_to_gemm
from .plan import Candidates, Limits, Plan, Problem, lay_out

# Up to the first number of tokens a family's kernels serve, and above the second torch's GEMM does, on dequantized
# weights. Between them the model decides, by the shape and the architecture.
_CLOSE_TOKENS = {HOPPER: 256, PORTABLE: 64, TURING: 64}
_MOST_TOKENS = {HOPPER: 2048, PORTABLE: 512, TURING: 512}
# Above this, a portable kernel is no rival for one of Hopper's.
_MOST_RIVAL_TOKENS = 192
# This many numbers of tokens are planned together, or of tokens that leave some experts idle.
_TOKENS_AT_ONCE, _IDLE_TOKENS_AT_ONCE = 2048, 128
_BUCKET = 32
_SMALL_BUCKETS = (1, 2, 4, 8, 16)


def bucket(m: int) -> int:
    """Numbers of tokens that fill the same tiles share a plan, which is that of the largest."""
    return 1 << (m - 1).bit_length() if m <= _BUCKET else _BUCKET * ceil_div(m, _BUCKET)


def _most_tokens(limits: Limits, granule: int) -> Mapping[str, float]:
    if HOPPER in limits.families and granule == 64:
        return _MOST_TOKENS | {PORTABLE: _MOST_RIVAL_TOKENS}
    return _MOST_TOKENS | {HOPPER: 0}


class _Choice(NamedTuple):
    """Most are never used, so a choice becomes a `Plan` only on demand."""

    winners: Candidates
    position: int
    time: float


class Planner:
    """The plans for x[m, k] by a stack of `experts` weights [n, k], for every m.

    The first question plans thousands of tokens at once, so that a new length costs next to nothing.
    """

    def __init__(self, limits: Limits, n: int, k: int, granule: int, experts: int = 1, has_gemm: bool = True) -> None:
        self._limits, self._shape, self._experts = limits, (n, k, granule), experts
        self._has_gemm = has_gemm and experts == 1
        self._most_tokens = _most_tokens(limits, granule) if self._has_gemm else {}
        self._choices: dict[Problem, _Choice | None] = {}
        self._plans: dict[Problem, Plan] = {}

    def plan(self, m: int) -> Plan | None:
        """None if no tensor-core kernel serves, or if the caller `has_gemm` and that is quicker."""
        if self._has_gemm and m > max(self._most_tokens.values()):
            return None
        problem = self._problem(m)
        if problem not in self._choices:
            self._choose(self._neighbours(m, problem))
        if (choice := self._choices[problem]) is None:
            return None
        if (plan := self._plans.get(problem)) is None:
            plan = self._plans[problem] = choice.winners.plan(choice.position, problem.n, problem.k)
        if plan.splits > 1 and m * problem.n >= 1 << 31:
            return None
        is_close = self._has_gemm and m > _CLOSE_TOKENS[plan.tiling.family]
        if is_close and loses_to_gemm(plan, choice.time, problem.m, problem._replace(m=m), self._limits):
            return None
        return plan

    def estimate(self, m: int) -> float | None:
        """The nanoseconds that the choice of `plan` takes, if it has one."""
        choice = self.plan(m) and self._choices[self._problem(m)]
        return choice.time if choice else None

    def _problem(self, m: int) -> Problem:
        busy = min(self._experts, m)
        # Routing is uneven, so leave room for more than an expert's share. Any one may get every token.
        tokens = m if self._experts == 1 or m <= 8 else max(8, ceil_div(3 * m, 2 * busy))
        return Problem(bucket(tokens), *self._shape, busy)

    def _neighbours(self, m: int, problem: Problem) -> list[Problem]:
        """`problem`, among those that are planned with it."""
        if m <= max(self._experts, 8) and self._experts > 1:
            first = (m - 1) // _IDLE_TOKENS_AT_ONCE * _IDLE_TOKENS_AT_ONCE
            lengths = range(first + 1, min(first + _IDLE_TOKENS_AT_ONCE, max(self._experts, 8)) + 1)
            return list(dict.fromkeys(map(self._problem, lengths)))
        first = (problem.m - 1) // _TOKENS_AT_ONCE * _TOKENS_AT_ONCE
        buckets = range(first + _BUCKET, first + _TOKENS_AT_ONCE + 1, _BUCKET)
        return [Problem(each, *self._shape, problem.batches) for each in (*(() if first else _SMALL_BUCKETS), *buckets)]

    def _choose(self, problems: list[Problem]) -> None:
        plans = lay_out(problems, self._limits, self._most_tokens)
        times = estimates(plans, problems, self._limits)
        ends = np.searchsorted(plans.problem, np.arange(len(problems) + 1)).tolist()
        best = {
            problem: start + times[start:stop].argmin()
            for problem, (start, stop) in zip(problems, itertools.pairwise(ends), strict=True)
            if start < stop
        }
        winners = plans.take(np.array(list(best.values()), np.intp))
        choices: dict[Problem, _Choice | None] = dict.fromkeys(problems)
        for position, (problem, index) in enumerate(best.items()):
            choices[problem] = _Choice(winners, position, float(times[index]))
        self._choices.update(choices)
