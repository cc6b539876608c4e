"""Times the plans for 4-bit products, and shows how far the planner's choice is from the best one."""

import argparse
import json
from pathlib import Path

import torch

import bnb_core
import harness
from bnb_core.backends import Backend, open_backend, using
from bnb_core.backends.cuda.matmul4.cost import ranked
from bnb_core.backends.cuda.matmul4.plan import Problem
from bnb_core.plugins.cuda.table.matmul4 import HOPPER, PORTABLE
from products import Weights


def time_with(backend: Backend, weights: Weights, m: int) -> float:
    with using(backend, "cuda"):
        return weights.time(m, replays=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="NxK")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 32, 64, 128])
    parser.add_argument("--plans", type=int, default=24, help="how many to time, in the planner's order")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write every time as JSON, to fit the model to")
    options = parser.parse_args()
    backend = open_backend("cuda", torch.device("cuda"))
    without_plans = backend.limited(without=[HOPPER, PORTABLE])
    rows, saved = [], []
    for shape in options.shapes:
        n, k = map(int, shape.split("x"))
        weights = Weights(bnb_core, n, k)
        for m in options.rows:
            torch.cuda.empty_cache()  # the pools of finished graphs, which a capture cannot reclaim
            problem, times = Problem(m, n, k, 64), []
            for plan in ranked(problem, backend.matmul4.limits)[: options.plans]:
                times.append(time_with(backend.with_plan(plan), weights, m))
                saved.append({**problem._asdict(), **plan._replace(geometry=None)._asdict(), "time": times[-1]})
            chosen, otherwise = weights.time(m, replays=3), time_with(without_plans, weights, m)
            saved.append({**problem._asdict(), "tiling": None, "time": otherwise})
            best = min(*times, otherwise)
            rows.append(
                (shape, m, *(f"{time:.1f}" for time in (chosen, min(times), otherwise)), f"{chosen / best:.2f}")
            )
    print(harness.card())
    harness.print_table(["N×K", "m", "Chosen, µs", "Best plan, µs", "Without a plan, µs", "Over the best"], rows)
    if options.save:
        options.save.write_text(json.dumps(saved))


if __name__ == "__main__":
    main()
