"""Times Turing's kernels, and what older GPUs get, beside float16. It needs a plugin for sm_75 alone.

A newer GPU runs that plugin's PTX, with plans that keep to Turing's 64 KB of shared memory.
"""

import contextlib
import statistics
import sys
from functools import partial

import torch

import bnb_core
import harness
import int8
from bnb_core.backends import open_backend, using
from matmul4 import LARGE
from products import Weights

ROWS = [1, 4, 8, 16, 32, 64, 128]
INT8_ROWS = [1, 16, 32, 128, 512, 4096]
OUTLIERS = 8


def four_bit(turing):
    """Speed over float16, as the geometric mean over the large shapes."""
    routes = {"Turing's kernels": turing, "Before sm_75": turing.with_route("general")}
    ratios = {name: [] for name in routes}
    for shape in LARGE:
        weights = Weights(bnb_core, *shape, torch.float16)
        dense = [weights.dense_time(m) for m in ROWS]
        for name, backend in routes.items():
            with using(backend, "cuda"):
                ratios[name].append([time / weights.time(m) for m, time in zip(ROWS, dense, strict=True)])
        torch.cuda.empty_cache()
    return [
        [name, *(f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows, strict=True))]
        for name, rows in ratios.items()
    ]


def eight_bit(turing):
    """Microseconds. The general kernel is timed on bfloat16, which it serves at every size."""
    copies = harness.copies_for_cold_cache(int8.N * int8.K)
    dense = [torch.randn(int8.N, int8.K, dtype=torch.float16, device="cuda") * 0.02 for _ in range(copies)]
    layers, older = [harness.int8_layer(bnb_core, weight) for weight in dense], turing.with_route("general")
    routes = {
        "float16": (None, [partial(torch.nn.functional.linear, weight=weight) for weight in dense], torch.float16),
        "Turing's kernels": (turing, layers, torch.float16),
        "Before sm_75, float16": (older, layers, torch.float16),
        "The general kernel": (older, layers, torch.bfloat16),
    }
    for name, (backend, products, dtype) in routes.items():
        inputs = (int8.make_input(m, OUTLIERS).to(dtype) for m in INT8_ROWS)
        with using(backend, "cuda") if backend else contextlib.nullcontext():
            times = [harness.gpu_time([partial(each, x) for each in products], replays=3) for x in inputs]
        yield [name, *(f"{time:.0f}" for time in times)]


@torch.no_grad()
def main():
    backend = open_backend("cuda", torch.device("cuda"))
    if backend.gpu.arch != 75:
        sys.exit(f"This GPU runs code for sm_{backend.gpu.arch}. docs/older_gpus.md says how to run that for sm_75.")
    turing = backend.limited(shared_bytes=64 << 10)
    print(harness.card())
    harness.print_table(["NF4, speed over float16", f"m = {ROWS[0]}", *map(str, ROWS[1:])], four_bit(turing))
    harness.print_table(["int8, µs", f"m = {INT8_ROWS[0]}", *map(str, INT8_ROWS[1:])], list(eight_bit(turing)))


if __name__ == "__main__":
    main()
