"""A model of the time that each plan for a 4-bit product takes.

The constants are nanoseconds on Hopper. They were fitted to the times that
`benchmarks/matmul4_plans.py` measures, which also shows how far each choice is from the best plan.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....plugins.cuda.table.matmul4 import PORTABLE, TILINGS, TMA, WARP_K, WGMMA
from .plan import (
    FUNCTIONS,
    IS_PORTABLE,
    IS_WGMMA,
    MAX_WARPS,
    ROW_TILE,
    SHARED_RESERVED_PER_CTA,
    TOKENS,
    WARP_ROWS,
    Candidates,
    Column,
    Limits,
    Plan,
    Problem,
    cover,
    lay_out,
)


class _StageCosts(NamedTuple):
    # Shared-memory time, which all warps of a multiprocessor compete for.
    row_tile: float
    warp_token: float
    # One warp's time for a row tile. Its further tiles, and the other warps on its scheduler, each add a share.
    warp: float
    warp_per_token: float
    further_tile: float
    crowding: float
    # Tensor-core time, for each row tile and token.
    product: float


_STAGE_COSTS = {
    PORTABLE: _StageCosts(40.8, 1.31, 488, 7.01, 0.345, 0.135, 1.06),
    TMA: _StageCosts(27.9, 1.56, 248, 5.74, 0.104, 0.0757, 1.17),
    WGMMA: _StageCosts(33.9, 0.314, 231, 0.297, 0, 0.335, 0.539),
}
# By the number of a tiling.
_COSTS = np.array([_STAGE_COSTS[tiling.function] for tiling in TILINGS]).T
_IS_TMA = FUNCTIONS == TMA
_MEMORY_LATENCY, _REFILL_BYTE = 784, 0.00476
_WAVE, _WARP_ROW, _FIRST_STAGE_BYTE = 2920, 7.31, 0.00316
_K_WARP, _OUTPUT_PER_K_WARP = 10.5, 0.0402
_SECOND_KERNEL, _PARTIAL_SUM = 1440, 0.0014
# Dequantizing and then torch's GEMM: once, for each weight, and for each multiplication on one multiprocessor.
_GEMM_START, _GEMM_WEIGHT, _GEMM_PRODUCT = 5990, 0.00105, 0.000294


def estimates(plans: Candidates, problems: Sequence[Problem], limits: Limits) -> Column:
    """Nanoseconds, leaving out the time to read the weights, which is the same for every plan."""
    _, n, k, _, _ = problems[0]
    m, batches = (each[plans.problem] for each in np.array([(each.m, each.batches) for each in problems], float).T)
    tiling, rows, k_warps, splits, stages = plans.tiling, plans.rows, plans.k_warps, plans.splits, plans.stages
    row_tile, warp_token, warp, warp_per_token, further_tile, crowding, product = (each[tiling] for each in _COSTS)
    tokens, warps = TOKENS[tiling], plans.row_warps * k_warps
    ctas = cover(batches * cover(m, tokens) * plans.groups * splits, limits.multiprocessors)
    by_memory = limits.shared_per_multiprocessor / (plans.shared_bytes + SHARED_RESERVED_PER_CTA)
    resident = np.minimum(ctas, np.floor(np.minimum(by_memory, MAX_WARPS[tiling] / plans.warps)))
    length = cover(cover(k, WARP_K * k_warps), splits)

    # A stage takes the longest of four times that overlap, though not perfectly.
    row_tiles = np.where(IS_WGMMA[tiling], warps, rows / ROW_TILE * k_warps)
    shared = resident * (row_tile * row_tiles + warp_token * warps * tokens)
    serial = (warp + warp_per_token * tokens) * (1 + crowding * (cover(resident * warps, 4) - 1))
    serial *= 1 + further_tile * (cover(rows, ROW_TILE * plans.row_warps) - 1)
    refills = np.maximum(0, 1 - (stages - IS_PORTABLE[tiling]) / length)  # their share of the stages
    stage_bytes = resident * k_warps * (64 * rows + 256 * plans.stored_tokens)
    latency = refills * (_MEMORY_LATENCY + _REFILL_BYTE * stage_bytes) / np.maximum(stages - ~_IS_TMA[tiling], 0.5)
    products = product * resident * row_tiles * tokens
    stage = np.cbrt(sum(time * time * time for time in (shared, serial, latency, products)))

    start = cover(ctas, resident) * (_WAVE + _WARP_ROW * WARP_ROWS[tiling] + _FIRST_STAGE_BYTE * stage_bytes)
    finish = ctas * k_warps * (_K_WARP + _OUTPUT_PER_K_WARP * rows * np.minimum(m, tokens))
    finish += (splits > 1) * (_SECOND_KERNEL + _PARTIAL_SUM * splits * batches * m * n)
    total: Column = start + ctas / resident * length * stage + finish
    return total


def loses_to_gemm(plan: Plan, time: float, planned_m: int, problem: Problem, limits: Limits) -> bool:
    """Whether dequantizing the weights for torch's GEMM is quicker. For hundreds of tokens or more.

    `time` is the plan's estimate for `planned_m` tokens, which fill as many tiles as the problem's.
    """
    m, n, k, *_ = problem
    if plan.splits > 1:
        time -= _PARTIAL_SUM * plan.splits * (planned_m - m) * n
    return time >= _GEMM_START + n * k * (_GEMM_WEIGHT + _GEMM_PRODUCT * m / limits.multiprocessors)


def ranked(problem: Problem, limits: Limits) -> list[Plan]:
    return list(by_estimate(problem, limits))


def by_estimate(problem: Problem, limits: Limits) -> Iterator[Plan]:
    """Every plan, from the quickest estimate to the slowest."""
    plans = lay_out([problem], limits, {})
    order = np.argsort(estimates(plans, [problem], limits), kind="stable")
    return (plans.plan(index, problem.n, problem.k) for index in order.tolist())
