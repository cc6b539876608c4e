"""Fits the constants of the 4-bit product's cost model to the times that `matmul4_plans.py --save` wrote.

It needs scipy and no GPU. It prints the constants for `backends/cuda/matmul4/cost.py`, and how far the plans that they
choose are from the best ones.
"""

import argparse
import gzip
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

import harness
from bnb_core.backends.cuda.matmul4.cost import COSTS, GEMM_COSTS, Costs, GemmCosts, estimates, gemm_estimate
from bnb_core.backends.cuda.matmul4.plan import FUNCTIONS, Candidates, Column, Limits, Problem, lay_out
from bnb_core.backends.cuda.matmul4.tuned import name_of
from bnb_core.plugins.cuda.table.matmul4 import WGMMA

# A plan's weight in the fit is its speed over the best one's, to this power. Slow plans need only be known as slow.
_FOCUS = 3
# The error that all plans of a product share changes no ranking. It counts only where the GEMM is a rival.
_FEWEST_GEMM_TOKENS, _SHARED_ERROR_WEIGHT = 64, 0.5
# A slight pull towards the present constants holds those that the times say nothing about.
_PULL = 0.02
# Tensor cores never set the pace of an mma.sync kernel on an H100, but they do where this constant is scaled up.
_HELD, _HOLD = "product", 10.0


class Sweep(NamedTuple):
    """The measured nanoseconds of a product's plans, and of the route through torch's GEMM."""

    problem: Problem
    limits: Limits
    plans: Candidates
    times: Column
    gemm: float

    def estimates(self, costs: Mapping[str, Costs]) -> Column:
        return estimates(self.plans, [self.problem], self.limits, costs)

    def errors(self, costs: Mapping[str, Costs]) -> Column:
        weights = (self.times.min() / self.times) ** _FOCUS
        weights /= np.linalg.norm(weights)
        errors = np.log(self.estimates(costs) / self.times)
        shared = np.average(errors, weights=weights**2)
        return weights * (errors - shared * (1 - _SHARED_ERROR_WEIGHT * (self.problem.m >= _FEWEST_GEMM_TOKENS)))

    def regret(self, costs: Mapping[str, Costs]) -> float:
        """The time of the plan that `costs` choose, over the best plan's."""
        return self.times[self.estimates(costs).argmin()] / self.times.min()


def read(paths: Sequence[Path]) -> Iterator[Sweep]:
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            records = json.load(file)
        for record in records:
            problem, (families, *sizes), times = Problem(*record["problem"]), record["limits"], record["ns"]
            limits = Limits(frozenset(families), *sizes)
            plans = lay_out([problem], limits, {})
            names = [name_of(plans.plan(index, problem.n, problem.k)) for index in range(len(plans.tiling))]
            if known := [index for index, name in enumerate(names) if name in times]:
                real = limits._replace(shared_per_multiprocessor=record["shared_per_multiprocessor"])
                measured = np.array([times[names[index]] for index in known], float)
                yield Sweep(problem, real, plans.take(np.array(known)), measured, times["gemm"])


def minimize(errors: Callable[[Column], Column], start: Column, pull: Column | float = _PULL) -> list[float]:
    """Positive constants, to three digits, for which the squares of `errors` are least."""
    start = np.maximum(start, 1e-6)
    found = least_squares(lambda logs: np.append(errors(start * np.exp(logs)), pull * logs), np.zeros(len(start)))
    return [float(f"{each:.3g}") for each in start * np.exp(found.x)]


def fit(sweeps: Sequence[Sweep]) -> dict[str, Costs]:
    """The constants of the kernels that were measured."""
    functions = sorted({str(function) for each in sweeps for function in FUNCTIONS[each.plans.tiling]})

    def table(values: Sequence[float]) -> dict[str, Costs]:
        return dict(zip(functions, map(Costs._make, np.reshape(values, (len(functions), -1)).tolist()), strict=True))

    def errors(values: Column) -> Column:
        costs = COSTS | table(values)
        return np.concatenate([each.errors(costs) for each in sweeps])

    pulls = [_HOLD if name == _HELD and each != WGMMA else _PULL for each in functions for name in Costs._fields]
    return table(minimize(errors, np.ravel([COSTS[each] for each in functions]), np.array(pulls)))


def fit_gemm(sweeps: Sequence[Sweep]) -> GemmCosts:
    rivals = [each for each in sweeps if each.problem.m >= _FEWEST_GEMM_TOKENS]

    def errors(values: Column) -> Column:
        return np.log([gemm_estimate(each.problem, each.limits, GemmCosts(*values)) / each.gemm for each in rivals])

    return GemmCosts(*minimize(errors, np.array(GEMM_COSTS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="times to fit, as JSON or gzipped JSON")
    parser.add_argument("--check", nargs="+", type=Path, default=[], metavar="FILE", help="times to leave out of it")
    options = parser.parse_args()
    sweeps = list(read(options.files))
    fitted = fit(sweeps)
    for function, costs in fitted.items():
        print(f"{function}: Costs{tuple(costs)}")
    print(f"GemmCosts{tuple(fit_gemm(sweeps))}\n")
    rows = []
    for name, judged in ("fitted", sweeps), ("left out", list(read(options.check))):
        for constants, costs in (("present", COSTS), ("new", COSTS | fitted)) if judged else ():
            regrets = [each.regret(costs) for each in judged]
            rows.append([f"{len(judged)} {name}", constants, f"{statistics.mean(regrets):.3f}", f"{max(regrets):.3f}"])
    harness.print_table(["Products", "Constants", "Chosen over the best, mean", "Worst"], rows)


if __name__ == "__main__":
    main()
