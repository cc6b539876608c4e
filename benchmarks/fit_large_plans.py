"""Times the plans of Hopper's 4-bit product of many tokens, and fits the constants of large_cost.py. Needs scipy."""

import argparse
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import harness
from bnb_core.backends import open_backend
from bnb_core.backends.cuda.backend import CudaBackend
from bnb_core.backends.cuda.matmul4.large_cost import COSTS, STAGES, Costs, estimate, ranked
from bnb_core.backends.cuda.matmul4.large_plan import LargePlan
from bnb_core.backends.cuda.matmul4.plan import Column, Limits, Problem
from bnb_core.cli.timing import Graphs, noise, weights4
from bnb_core.plugins.cuda.table.matmul4_large import Shape
from fit_plans import minimize

LAYERS = [(14336, 4096), (4096, 14336), (5120, 13824), (9216, 3072), (4096, 4096), (8960, 1536)]
ROWS = [64, 128, 160, 200, 256, 300, 384, 512, 600, 1100, 2048]
_PLANS, _CALLS = 16, 4

Constants = tuple[Costs, Mapping[Shape, float]]


class Sweep(NamedTuple):
    """The measured nanoseconds of a product's likeliest plans."""

    problem: Problem
    limits: Limits
    times: dict[LargePlan, float]

    def estimates(self, constants: Constants) -> Column:
        return np.array([estimate(plan, self.problem, self.limits, *constants) for plan in self.times])

    def errors(self, constants: Constants) -> Column:
        """The error that all plans share changes no ranking among them, so it counts half."""
        errors = np.log(self.estimates(constants) / list(self.times.values()))
        return errors - errors.mean() / 2

    def regret(self, constants: Constants) -> float:
        times = list(self.times.values())
        return times[self.estimates(constants).argmin()] / min(times)


def measure(backend: CudaBackend, device: torch.device) -> Iterator[Sweep]:
    graphs, limits = Graphs(device), backend.matmul4.limits
    for n, k in LAYERS:
        weights = itertools.cycle(weights4(device, torch.bfloat16, n, k))
        for m, transposed in itertools.product(ROWS, (False, True)):
            x, problem = noise(device, torch.bfloat16, m, n if transposed else k), Problem(m, n, k, 64)
            plans = ranked(problem, limits, transposed)[:_PLANS]
            for plan in plans:
                prepare = partial(backend.with_plan(plan).prepare_matmul4, x, transposed=transposed)
                graphs.add([partial(prepare(each), x, each, None, None) for each in itertools.islice(weights, _CALLS)])
            yield Sweep(
                problem, limits, {plan: 1e9 * time for plan, time in zip(plans, graphs.seconds(3), strict=True)}
            )


def fit(sweeps: Sequence[Sweep]) -> Constants:
    def constants(values: Sequence[float]) -> Constants:
        return Costs._make(values[: len(COSTS)]), dict(zip(STAGES, values[len(COSTS) :], strict=True))

    def errors(values: Column) -> Column:
        return np.concatenate([each.errors(constants(values.tolist())) for each in sweeps])

    return constants(minimize(errors, np.array([*COSTS, *STAGES.values()])))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = torch.device("cuda", 0)
    sweeps = list(measure(open_backend("cuda", device), device))
    costs, stages = fitted = fit(sweeps)
    print(harness.card(), f"Costs{tuple(costs)}", sep="\n")
    print(*(f"Shape{tuple(shape)}: {time:.0f}," for shape, time in stages.items()), "", sep="\n")
    rows = []
    for name, constants in ("present", (COSTS, STAGES)), ("new", fitted):
        regrets = [each.regret(constants) for each in sweeps]
        rows.append([name, f"{statistics.mean(regrets):.3f}", f"{max(regrets):.3f}"])
    harness.print_table(["Constants", "Chosen over the best, mean", "Worst"], rows)


if __name__ == "__main__":
    main()
