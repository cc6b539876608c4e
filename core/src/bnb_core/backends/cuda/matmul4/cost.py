"""Chooses among the plans for a 4-bit product, by a model of the time that each takes.

The constants are nanoseconds on Hopper. They were fitted to the times that
`benchmarks/matmul4_plans.py` measures, which also shows how far each choice is from the best plan.
"""

import functools
from typing import NamedTuple

from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4 import PORTABLE, TMA, WGMMA
from .plan import ROW_TILE, SHARED_RESERVED_PER_CTA, WARP_K, Limits, Plan, Problem, candidates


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
_MEMORY_LATENCY, _REFILL_BYTE = 784, 0.00476
_WAVE, _WARP_ROW, _FIRST_STAGE_BYTE = 2920, 7.31, 0.00316
_K_WARP, _OUTPUT_PER_K_WARP = 10.5, 0.0402
_SECOND_KERNEL, _PARTIAL_SUM = 1440, 0.0014
# Dequantizing and then torch's GEMM: once, for each weight, and for each multiplication on one multiprocessor.
_GEMM_START, _GEMM_WEIGHT, _GEMM_PRODUCT = 5990, 0.00105, 0.000294


def estimate(plan: Plan, problem: Problem, limits: Limits) -> float:
    """Nanoseconds, leaving out the time to read the weights, which is the same for every plan."""
    m, n, k, _, batches = problem
    function, tokens, _, warp_rows, max_warps = plan.tiling
    costs, warps = _STAGE_COSTS[function], plan.row_warps * plan.k_warps
    ctas = ceil_div(batches * ceil_div(m, tokens) * plan.groups * plan.splits, limits.multiprocessors)
    by_memory = limits.shared_per_multiprocessor // (plan.shared_bytes + SHARED_RESERVED_PER_CTA)
    resident = min(ctas, by_memory, 32 * max_warps // plan.threads)
    length = ceil_div(ceil_div(k, WARP_K * plan.k_warps), plan.splits)

    # A stage takes the longest of four times that overlap, though not perfectly.
    row_tiles = warps if function == WGMMA else plan.rows // ROW_TILE * plan.k_warps
    shared = resident * (costs.row_tile * row_tiles + costs.warp_token * warps * tokens)
    serial = (costs.warp + costs.warp_per_token * tokens) * (1 + costs.crowding * (ceil_div(resident * warps, 4) - 1))
    serial *= 1 + costs.further_tile * (ceil_div(plan.rows, ROW_TILE * plan.row_warps) - 1)
    refills = max(0, 1 - (plan.stages - (function == PORTABLE)) / length)  # their share of the stages
    stage_bytes = resident * plan.k_warps * (64 * plan.rows + 256 * plan.stored_tokens)
    latency = refills * (_MEMORY_LATENCY + _REFILL_BYTE * stage_bytes) / max(plan.stages - (function != TMA), 0.5)
    products = costs.product * resident * row_tiles * tokens
    stage: float = (shared**3 + serial**3 + latency**3 + products**3) ** (1 / 3)

    start = ceil_div(ctas, resident) * (_WAVE + _WARP_ROW * warp_rows + _FIRST_STAGE_BYTE * stage_bytes)
    finish = ctas * plan.k_warps * (_K_WARP + _OUTPUT_PER_K_WARP * plan.rows * min(m, tokens))
    if plan.splits > 1:
        finish += _SECOND_KERNEL + _PARTIAL_SUM * plan.splits * batches * m * n
    return start + ctas / resident * length * stage + finish


def beats_gemm(plan: Plan, problem: Problem, limits: Limits) -> bool:
    """Whether the plan is quicker than dequantizing the weights for torch's GEMM. For hundreds of tokens or more."""
    m, n, k, *_ = problem
    by_gemm = _GEMM_START + n * k * (_GEMM_WEIGHT + _GEMM_PRODUCT * m / limits.multiprocessors)
    return estimate(plan, problem, limits) < by_gemm


def choose(problem: Problem, limits: Limits) -> Plan | None:
    """The best plan, or None if no tensor-core kernel serves the problem."""
    # Choosing takes a few milliseconds, so numbers of tokens that fill the same tiles share a choice.
    m = problem.m
    return _choose(problem._replace(m=1 << (m - 1).bit_length() if m <= 64 else 32 * ceil_div(m, 32)), limits)


@functools.lru_cache(maxsize=1024)
def _choose(problem: Problem, limits: Limits) -> Plan | None:
    return min(candidates(problem, limits), key=lambda plan: estimate(plan, problem, limits), default=None)
