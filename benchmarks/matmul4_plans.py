"""Times every candidate for 4-bit products, and shows how far the default and the tuned choice are from the best.

The few fastest, the default and the winner of `bnb-core tune` are then timed again, by the other benchmarks' method.
"""

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import bnb_core
import harness
from bnb_core.backends import open_backend, using
from bnb_core.backends.cuda.backend import CudaBackend
from bnb_core.backends.cuda.matmul4.tuned import name_of
from bnb_core.cli.tune.race import Heat, Race
from bnb_core.plugins.cuda import driver
from products import Weights

_SWEEP, _FINALISTS = Heat(0, 3, 150e-6), 4


def sweep(race: Race, m: int, most: int | None = None) -> dict[Any, float]:
    """The seconds of each candidate, or of the `most` likeliest and the routes without a plan."""
    x, found = race.input(m), list(race.backend.matmul4.candidates(race.form, m))
    entrants = list(dict.fromkeys([*found[:most], *(each for each in found if isinstance(each, str))]))
    return dict(zip(entrants, race.seconds(x, entrants, _SWEEP, race.roughly(x, entrants[0])), strict=True))


def record(race: Race, m: int, times: dict[Any, float]) -> dict[str, Any]:
    """What `fit_plans.py` reads."""
    limits = race.backend.matmul4.limits
    return {
        "problem": [m, race.form.n, race.form.k, race.form.granule],
        "limits": [sorted(limits.families), *limits[1:]],
        # A forced route plans for less shared memory than the card has.
        "shared_per_multiprocessor": race.backend.gpu.device.attribute(driver.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        "ns": {name_of(each): round(1e9 * time) for each, time in times.items()},
    }


def compare(backend: CudaBackend, n: int, k: int, rows: Sequence[int], saved: list[Any]) -> Iterator[list[float]]:
    """For each number of rows, the microseconds of the best, the default and the tuned candidate."""
    race = Race(backend, n, k)
    weights = Weights(bnb_core, n, k, race.dtype)
    for m in rows:
        times = sweep(race, m)
        saved.append(record(race, m, times))
        default, tuned = backend.matmul4.default(race.form, m), race.run(m).winner
        again = {}
        for each in dict.fromkeys([*sorted(times, key=times.get)[:_FINALISTS], default, tuned]):
            with using(CudaBackend(backend.gpu, each), "cuda"):
                again[each] = weights.time(m)
        torch.cuda.empty_cache()  # the pools of finished graphs, which a capture cannot reclaim
        yield [min(again.values()), again[default], again[tuned]]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="NxK")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 32, 64, 128, 192])
    parser.add_argument("--route", choices=["portable"], help="force the kernels that other GPUs get")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write every time as JSON, for fit_plans.py")
    options = parser.parse_args(arguments)
    backend = open_backend("cuda", torch.device("cuda"))
    backend = backend.with_route(options.route) if options.route else backend
    table, ratios, saved = [], [], []
    for shape in options.shapes:
        found = compare(backend, *map(int, shape.split("x")), options.rows, saved)
        for m, (best, *chosen) in zip(options.rows, found, strict=True):
            ratios.append([time / best for time in chosen])
            table.append([shape, m, f"{best:.1f}", *(f"{ratio:.3f}" for ratio in ratios[-1])])
    for name, summary in ("mean", statistics.geometric_mean), ("worst", max):
        table.append([name, "", "", *(f"{summary(each):.3f}" for each in zip(*ratios, strict=True))])
    print(harness.card())
    harness.print_table(["N×K", "m", "Best, µs", "Default over the best", "Tuned over the best"], table)
    if options.save:
        options.save.write_text(json.dumps(saved))


if __name__ == "__main__":
    main()
