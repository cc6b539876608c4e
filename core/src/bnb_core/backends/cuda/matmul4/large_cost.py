"""A model of the time that each plan for the 4-bit product of many tokens takes, in nanoseconds on an H100.

`benchmarks/fit_large_plans.py` fits its constants.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4_large import SHAPES, STAGE, Shape
from .cost import GEMM_COSTS, gemm_estimate
from .large_plan import LargePlan, candidates
from .plan import Limits, Problem
from .planner import bucket


class Costs(NamedTuple):
    """The constants that all shapes share."""

    start: float
    pair_start: float
    # For each sum of a tile: storing it, handing it over, and taking it from each other worker.
    store: float
    give: float
    take: float
    # Shares of a stage's time. Pairs load less, and idle multiprocessors leave the others a higher clock. Workers
    # that are at different stages share less in L2, which counts for each byte of input that they read between them.
    pair_gain: float
    idle_gain: float
    uneven_byte: float


COSTS = Costs(3080, 131, 0.0379, 0.0974, 0.058, 0.0173, 0.318, 8.26e-10)
# A stage, while every multiprocessor is busy.
STAGES = {
    Shape(0, 128, 1, 3): 584,
    Shape(0, 160, 1, 3): 665,
    Shape(0, 192, 1, 3): 765,
    Shape(0, 192, 1, 2): 530,
    Shape(0, 224, 1, 2): 585,
    Shape(0, 256, 1, 2): 661,
    Shape(1, 64, 2, 2): 579,
    Shape(1, 128, 1, 2): 488,
    Shape(1, 128, 2, 2): 780,
    Shape(1, 160, 2, 2): 951,
    Shape(1, 192, 1, 2): 581,
    Shape(1, 224, 1, 2): 642,
    Shape(1, 256, 1, 2): 711,
}
# Thousands of tokens lower the clock for torch's GEMM too.
_GEMM_COSTS = GEMM_COSTS._replace(product=0.000335)


def _token_tiles(problem: Problem, tokens: int) -> int:
    """As many as are likely: on average, an expert leaves half of its last tile empty."""
    m, busy = problem.m, min(problem.m, problem.batches)
    return ceil_div(m, tokens) if busy == 1 else max(busy, m // tokens + busy // 2)


def estimate(
    plan: LargePlan, problem: Problem, limits: Limits, of: Costs = COSTS, stages: Mapping[Shape, float] = STAGES
) -> float:
    _, across, depth, workers, shared, sharers = plan.lay_out(problem, limits)
    sums, busy = plan.tokens * plan.shape.outputs, (workers << plan.paired) / limits.multiprocessors
    stage = stages[plan.shape] * (1 - of.pair_gain * plan.paired - of.idle_gain * (1 - busy))
    waves = ceil_div(_token_tiles(problem, plan.tokens) * across - shared, workers)
    time = of.start + of.pair_start * plan.paired + waves * (depth * stage + of.store * sums)
    if not sharers:
        return time
    is_uneven = sharers % shared > 0
    input_bytes = min(problem.m, ceil_div(shared, across) * plan.tokens) * depth * 2 * STAGE
    time += ceil_div(shared * depth, sharers) * stage * (1 + of.uneven_byte * input_bytes * is_uneven)
    givers = max(sharers / shared - 1, 0) + is_uneven
    return time + sums * (of.store * ceil_div(shared, sharers) + of.give * busy * sharers / workers + of.take * givers)


def by_gemm(problem: Problem, limits: Limits) -> float:
    """The estimate for dequantizing and then torch's GEMM."""
    return gemm_estimate(problem, limits, _GEMM_COSTS)


def ranked(problem: Problem, limits: Limits, transposed: bool = False) -> list[LargePlan]:
    """Every plan, from the quickest estimate to the slowest."""
    plans = (plan for shape in SHAPES if shape.transposed == transposed for plan in candidates(shape, problem, limits))
    return sorted(plans, key=lambda plan: estimate(plan, problem, limits))


def quickest(problem: Problem, limits: Limits, transposed: bool, to_beat: float) -> LargePlan | None:
    """The first of `ranked` for the bucket of tokens, if its estimate is below `to_beat`."""
    time, plan = _quickest(problem._replace(m=bucket(problem.m)), limits, transposed)
    return plan if time < to_beat else None


@lru_cache(4096)
def _quickest(problem: Problem, limits: Limits, transposed: bool) -> tuple[float, LargePlan | None]:
    def least(shape: Shape) -> float:
        stages = _token_tiles(problem, shape.tokens) * problem.n * problem.k / (STAGE * shape.outputs)
        return COSTS.start + stages * STAGES[shape] * (1 - COSTS.pair_gain) / limits.multiprocessors

    best: tuple[float, LargePlan | None] = float("inf"), None
    for bound, shape in sorted((least(shape), shape) for shape in SHAPES if shape.transposed == transposed):
        if bound >= best[0]:
            break
        for plan in candidates(shape, problem, limits):
            if (time := estimate(plan, problem, limits)) < best[0]:
                best = time, plan
    return best
