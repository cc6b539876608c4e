"""Plans for the 4-bit product of many tokens on Hopper. The kernel's side of them is in large_schedule.cuh."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4_large import LARGE, RING_OFFSET, STAGE, Shape
from .plan import Limits, Problem

Sharing = Literal["none", "split", "last", "two"]
SHARINGS: tuple[Sharing, ...] = get_args(Sharing)

_FEWEST_SLOTS, _MOST_SLOTS = 3, 8
_SHARING = {
    "none": "whole tiles",
    "split": "the last wave's tiles split evenly",
    "last": "the last wave shared",
    "two": "the last two waves shared",
}


def reads(problem: Problem) -> bool:
    """Whether the large and the transposed kernels can read such a weight."""
    return problem.granule == STAGE and problem.n % 8 == 0


def token_tiles(problem: Problem, tokens: int) -> int:
    """Enough for any routing, where `problem.m` counts the tokens of all its `batches`, which are experts."""
    m, experts = problem.m, problem.batches
    return ceil_div(m, tokens) if experts == 1 else min(m, m // tokens + experts)


class Layout(NamedTuple):
    """A plan, worked out for one problem. The first `sharers` workers deal out the stages of `shared_tiles`."""

    token_tiles: int
    output_tiles: int
    depth: int
    workers: int
    shared_tiles: int
    sharers: int


class LargePlan(NamedTuple):
    """A compiled shape, and how its tiles are dealt. It serves any number of tokens.

    `sharing` says what becomes of a last wave that would leave workers idle. With `split`, each of its tiles is cut
    into as many equal parts as there are workers for. With `last`, its stages are dealt to all workers, and with
    `two` so are those of the wave before.
    """

    shape: Shape
    paired: bool  # whether clusters of two CTAs share their loads of the input
    sharing: Sharing

    @property
    def transposed(self) -> bool:
        return bool(self.shape.transposed)

    @property
    def tokens(self) -> int:
        return self.shape.tokens

    def kernel(self, kind: str) -> str:
        return "_".join(map(str, (LARGE, kind, *self.shape)))

    def slots(self, limits: Limits) -> int:
        return min((limits.shared_per_block - RING_OFFSET) // self.shape.slot_bytes, _MOST_SLOTS)

    def serves(self, problem: Problem, limits: Limits) -> bool:
        return (
            LARGE in limits.families
            and reads(problem)
            and self.slots(limits) >= _FEWEST_SLOTS
            and limits.multiprocessors > self.paired
            and (problem.batches == 1 or self.sharing == "none")
        )

    def lay_out(self, problem: Problem, limits: Limits) -> Layout:
        outputs, reduction = (problem.k, problem.n) if self.transposed else (problem.n, problem.k)
        down, across = token_tiles(problem, self.tokens), ceil_div(outputs, self.shape.outputs << self.paired)
        tiles, depth, workers = down * across, ceil_div(reduction, STAGE), limits.multiprocessors >> self.paired
        shared = tiles % workers
        if self.sharing == "two" and shared and tiles > workers:
            shared += workers
        # Taking over a worker's sums lasts about as long as two stages, so more parts than this would not pay.
        sharers = min(workers, shared * math.isqrt(max(depth // 2, 1)))
        if self.sharing == "split" and shared:
            sharers -= sharers % shared
        if self.sharing == "none" or sharers <= shared % workers:
            shared = sharers = 0
        return Layout(down, across, depth, min(workers, max(tiles, sharers)), shared, sharers)

    def __str__(self) -> str:
        pairs = " in pairs" if self.paired else ""
        return f"tiles of {self.tokens} tokens by {self.shape.outputs} outputs{pairs}, {_SHARING[self.sharing]}"


def candidates(shape: Shape, problem: Problem, limits: Limits) -> Iterator[LargePlan]:
    """Every plan of a shape that serves, but for those that come to the same as an earlier one."""
    for paired in False, True:
        plans = (LargePlan(shape, paired, each) for each in SHARINGS)
        found: dict[Layout, LargePlan] = {}
        for plan in plans:
            if plan.serves(problem, limits):
                found.setdefault(plan.lay_out(problem, limits), plan)
        yield from found.values()
