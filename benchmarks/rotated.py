"""The speed of `matmul_4bit(..., int8=True)`, forward and backward, beside bf16 and the exact 4-bit product."""

import argparse
import math
import statistics
from collections.abc import Callable, Sequence

import torch

import bnb_core
import harness
from bnb_core.backends import backend_for
from bnb_core.ops.matmul4 import matmul4
from products import Weights

LARGE = [(14336, 4096), (4096, 14336), (18944, 3584), (28672, 8192)]
SMALL = [(4096, 4096), (1024, 4096)]
COPIES, REPLAYS = 4, 3
Calls = Sequence[Callable[[], object]]


def _in_turns(candidates: dict[str, Calls], milliseconds: float) -> dict[str, float]:
    """Long work lowers the GPU's clock, so each candidate runs equally long, once early and once late."""
    times, replays = dict.fromkeys(candidates, 0.0), {}
    for name, calls in candidates.items():
        replays[name] = math.ceil(1e3 * milliseconds / (harness.gpu_time(calls, 1) * len(calls)))
    for name in [*candidates, *reversed(candidates)]:
        times[name] += harness.gpu_time(candidates[name], replays[name]) / 2
    return times


def measure(weights: Weights, m: int, milliseconds: float) -> dict[str, float]:
    """Microseconds of the product and of the input's gradient together, and of the passes that round operands."""
    dense, backend = weights.dense, backend_for(weights.dense)
    x, grad = weights.input(m), torch.randn(m, len(dense), device="cuda", dtype=dense.dtype)
    packed = [state.weight(codes) for codes, state in weights.copies[:COPIES]]

    def both(weight, int8):
        return matmul4(x, weight, int8=int8), matmul4(grad, weight, None, True, int8=int8)

    times = _in_turns(
        {
            "int8": [lambda w=w: both(w, True) for w in packed],
            "bf16": [lambda w=w: (x @ w.T, grad @ w) for w in [dense, dense.clone()] * (len(packed) // 2)],
            "exact": [lambda w=w: both(w, False) for w in packed],
        },
        milliseconds,
    )
    passes = {
        "inputs": [lambda: (backend.rotate_input(x), backend.rotate_input(grad))] * COPIES,
        "weight": [lambda w=w: backend.rotate_4bit(w, False) for w in packed],
        "transposed weight": [lambda w=w: backend.rotate_4bit(w, True) for w in packed],
    }
    error = max(map(harness.relative_error, both(packed[0], True), both(packed[0], False)))
    return (
        times | {name: harness.gpu_time(calls, REPLAYS) for name, calls in passes.items()} | {"error, %": 100 * error}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    parser.add_argument("--milliseconds", type=float, default=100, help="how long a candidate's turn lasts")
    options, results = parser.parse_args(), {}
    rows = options.rows
    for shape in LARGE + SMALL:
        weights = Weights(bnb_core, *shape)
        results |= {(shape, m): measure(weights, m, options.milliseconds) for m in rows}
        torch.cuda.empty_cache()

    def speeds(shapes: list[tuple[int, int]], name: str) -> list[str]:
        means = (statistics.geometric_mean(results[s, m]["bf16"] / results[s, m][name] for s in shapes) for m in rows)
        return [f"{mean:.2f}" for mean in means]

    print(harness.card())
    table = [(f"Large shapes, {name}", *speeds(LARGE, name)) for name in ("int8", "exact")]
    table += [(f"{n}×{k}, {name}", *speeds([(n, k)], name)) for n, k in LARGE + SMALL for name in ("int8", "exact")]
    harness.print_table(["Speed over bf16", *(f"m = {m}" for m in rows)], table)
    harness.print_table(
        ["Microseconds", "m", *next(iter(results.values()))],
        [(f"{n}×{k}", m, *(f"{value:.1f}" for value in each.values())) for ((n, k), m), each in results.items()],
    )


if __name__ == "__main__":
    main()
