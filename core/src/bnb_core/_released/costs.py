"""The released cost model of the 4-bit product, which took one plan at a time."""

import numpy as np

from ..backends.cuda.matmul4.cost import estimates, loses_to_gemm, ranked
from ..backends.cuda.matmul4.plan import Candidates, Limits, Plan, Problem
from ..plugins.cuda.table.matmul4 import TILINGS


def estimate(plan: Plan, problem: Problem, limits: Limits) -> float:
    values = plan._asdict() | {"tiling": TILINGS.index(plan.tiling), "warps": plan.threads // 32}
    alone = Candidates._make(np.array([values.get(name, 0)]) for name in Candidates._fields)
    return float(estimates(alone, [problem], limits)[0])


def beats_gemm(plan: Plan, problem: Problem, limits: Limits) -> bool:
    return not loses_to_gemm(plan, estimate(plan, problem, limits), problem.m, problem, limits)


def choose(problem: Problem, limits: Limits) -> Plan | None:
    return next(iter(ranked(problem, limits)), None)
