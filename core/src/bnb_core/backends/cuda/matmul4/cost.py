"""A model of the time that each plan for a 4-bit product takes.

The constants are nanoseconds on an H100. `benchmarks/fit_plans.py` fits them to the times that
`benchmarks/matmul4_plans.py` measures. For other GPUs, the terms of tensor cores and of memory are scaled.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....plugins.cuda.table.matmul4 import PORTABLE, TILINGS, TMA, TURING, WARP_K, WGMMA
from .architectures import slowness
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


class Costs(NamedTuple):
    """The constants of one kernel."""

    # In a stage: shared-memory time, which all warps of a multiprocessor compete for.
    row_tile: float
    warp_token: float
    # One warp's time for a row tile. Its further tiles, and the other warps on its scheduler, each add a share.
    warp: float
    warp_per_token: float
    further_tile: float
    crowding: float
    # Tensor-core time, for each row tile and token.
    product: float
    # The wait for a slot's refill.
    latency: float
    refill_byte: float
    # Starting a wave of CTAs.
    wave: float
    warp_row: float
    first_stage_byte: float
    # Adding the sums of a CTA's warps along K, and those of the CTAs along K.
    k_warp: float
    output_per_k_warp: float
    second_kernel: float
    partial_sum: float


class GemmCosts(NamedTuple):
    """The constants of dequantizing and then torch's GEMM. All but the first are times on one multiprocessor."""

    start: float
    dequantized_weight: float
    # The GEMM reads and multiplies at once.
    read_weight: float
    product: float


# fmt: off
COSTS = {
    TURING: Costs(40.9, 2.15, 424, 11.4, 0.205, 0.323, 1.06, 99.1,
                  0.0017, 1810, 6.9, 0.00198, 7.36, 0.0218, 2170, 0.00225),
    PORTABLE: Costs(38.6, 1.17, 360, 11.6, 0.111, 0.214, 1.06, 409,
                    0.00405, 3270, 7.37, 0.00418, 9.14, 0.0204, 1830, 0.0011),
    TMA: Costs(27.9, 1.56, 248, 5.74, 0.104, 0.0757, 1.17, 784,
               0.00476, 2920, 7.31, 0.00316, 10.5, 0.0402, 1440, 0.0014),
    WGMMA: Costs(33.9, 0.314, 231, 0.297, 0, 0.335, 0.539, 784,
                 0.00476, 2920, 7.31, 0.00316, 10.5, 0.0402, 1440, 0.0014),
}
# fmt: on
GEMM_COSTS = GemmCosts(5990, 0.1386, 0.075, 0.000294)
_IS_TMA = FUNCTIONS == TMA


def estimates(
    plans: Candidates, problems: Sequence[Problem], limits: Limits, costs: Mapping[str, Costs] = COSTS
) -> Column:
    """Nanoseconds, leaving out the time to read the weights, which is the same for every plan."""
    _, n, k, _, _ = problems[0]
    m, batches = (each[plans.problem] for each in np.array([(each.m, each.batches) for each in problems], float).T)
    tiling, rows, k_warps, splits, stages = plans.tiling, plans.rows, plans.k_warps, plans.splits, plans.stages
    of = Costs._make(each[tiling] for each in np.array([costs[each.function] for each in TILINGS]).T)
    tokens, warps = TOKENS[tiling], plans.row_warps * k_warps
    ctas = cover(batches * cover(m, tokens) * plans.groups * splits, limits.multiprocessors)
    by_memory = limits.shared_per_multiprocessor / (plans.shared_bytes + SHARED_RESERVED_PER_CTA)
    resident = np.clip(np.floor(np.minimum(by_memory, MAX_WARPS[tiling] / plans.warps)), 1, ctas)
    length = cover(cover(k, WARP_K * k_warps), splits)

    # A stage takes the longest of four times that overlap, though not perfectly.
    row_tiles = np.where(IS_WGMMA[tiling], warps, rows / ROW_TILE * k_warps)
    shared = resident * (of.row_tile * row_tiles + of.warp_token * warps * tokens)
    serial = (of.warp + of.warp_per_token * tokens) * (1 + of.crowding * (cover(resident * warps, 4) - 1))
    serial *= 1 + of.further_tile * (cover(rows, ROW_TILE * plans.row_warps) - 1)
    refills = np.maximum(0, 1 - (stages - IS_PORTABLE[tiling]) / length)  # their share of the stages
    stage_bytes = resident * k_warps * (64 * rows + 256 * plans.stored_tokens)
    latency = refills * (of.latency + of.refill_byte * stage_bytes) / np.maximum(stages - ~_IS_TMA[tiling], 0.5)
    products = slowness(limits.capability).mma * of.product * resident * row_tiles * tokens
    stage = np.cbrt(sum(time * time * time for time in (shared, serial, latency, products)))

    start = cover(ctas, resident) * (of.wave + of.warp_row * WARP_ROWS[tiling] + of.first_stage_byte * stage_bytes)
    finish = ctas * k_warps * (of.k_warp + of.output_per_k_warp * rows * np.minimum(m, tokens))
    finish += (splits > 1) * (of.second_kernel + of.partial_sum * splits * batches * m * n)
    total: Column = start + ctas / resident * length * stage + finish
    return total


def gemm_estimate(problem: Problem, limits: Limits, costs: GemmCosts = GEMM_COSTS) -> float:
    """The nanoseconds of dequantizing the weights and then torch's GEMM."""
    m, n, k, *_ = problem
    slow = slowness(limits.capability)
    gemm = max(slow.memory * costs.read_weight, slow.gemm * costs.product * m)
    return costs.start + n * k / limits.multiprocessors * (slow.memory * costs.dequantized_weight + gemm)


def loses_to_gemm(plan: Plan, time: float, planned_m: int, problem: Problem, limits: Limits) -> bool:
    """Whether dequantizing the weights for torch's GEMM is quicker. For so many tokens that reading them is hidden.

    `time` is the plan's estimate for `planned_m` tokens, which fill as many tiles as the problem's.
    """
    if plan.splits > 1:
        time -= COSTS[plan.tiling.function].partial_sum * plan.splits * (planned_m - problem.m) * problem.n
    return time >= gemm_estimate(problem, limits)


def ranked(problem: Problem, limits: Limits) -> list[Plan]:
    return list(by_estimate(problem, limits))


def by_estimate(problem: Problem, limits: Limits) -> Iterator[Plan]:
    """Every plan, from the quickest estimate to the slowest."""
    plans = lay_out([problem], limits, {})
    order = np.argsort(estimates(plans, [problem], limits), kind="stable")
    return (plans.plan(index, problem.n, problem.k) for index in order.tolist())
