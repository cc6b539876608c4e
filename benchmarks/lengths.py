"""The host time of a pass through 224 layers shaped like Llama 3 8B's, as the length of the input changes.

Only the host is timed: each pass starts on an idle GPU, and its launches fit in the driver's queue.
"""

import gc
import random
import statistics
import time
from collections.abc import Callable
from types import ModuleType

import torch

import harness

BLOCKS = 32
BLOCK = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
LENGTHS = range(1, 51)
# The 4-bit planner has a bucket for every 32 rows. The first of these lengths lie in one that `LENGTHS` has used.
NEARBY, FAR = range(51, 64), range(70, 256, 32)
LAYERS = {"Linear4bit": (harness.nf4_layer, torch.bfloat16), "Linear8bitLt": (harness.int8_layer, torch.float16)}


def _passes(library: ModuleType, make: Callable[..., torch.nn.Module], dtype: torch.dtype) -> dict[str, list[float]]:
    dense = {shape: torch.randn(shape, device="cuda", dtype=dtype) * 0.02 for shape in set(BLOCK)}
    layers = [make(library, dense[shape]) for shape in BLOCK * BLOCKS]
    inputs = {k: torch.randn(2, max(FAR), k, device="cuda", dtype=dtype).clamp(-5, 5) for _, k in BLOCK}
    # Blocks for the allocator to cut results from, so that no pass waits for cudaMalloc.
    [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1 << 28, *[1 << 19] * 64)]

    def one_pass(m: int) -> float:
        # As in a model, one layer's input does not lie where that of the last did.
        calls = [(layer, inputs[layer.in_features][number % 2, :m]) for number, layer in enumerate(layers)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for layer, x in calls:
            layer(x)
        return 1e3 * (time.perf_counter() - start)

    gc.collect()
    times = {"first": [one_pass(1)], "one": [], "many": []}
    for m in LENGTHS:
        one_pass(m)
    # Lengths differ in their kernels, so each is compared with itself.
    for m in LENGTHS:
        one_pass(m)
        times["one"].append(one_pass(m))
    for _ in range(2):
        times["many"] += map(one_pass, random.Random(0).sample(LENGTHS, len(LENGTHS)))
    for name, lengths in ("nearby", NEARBY), ("far", FAR):
        times[name] = [one_pass(m) - statistics.median(one_pass(m) for _ in range(3)) for m in lengths]
    return times


@torch.no_grad()
def measure(library: ModuleType) -> dict[str, dict[str, list[float]]]:
    return {name: _passes(library, *recipe) for name, recipe in LAYERS.items()}


def main() -> None:
    ours, theirs = harness.measure_both(harness.parser(__doc__).parse_args(), measure)
    rows = []
    for library, results in ("bnb-core", ours), ("bitsandbytes", theirs or {}):
        for name, times in results.items():
            one, many = statistics.mean(times["one"]), statistics.mean(times["many"])
            added = (f"{statistics.median(times[key]):.2f}, {max(times[key]):.2f}" for key in ("nearby", "far"))
            passes = (f"{value:.2f}" for value in (times["first"][0], one, many))
            rows.append((f"{library} {name}", *passes, f"{many / one:.2f}×", *added))
    print(f"{harness.card()}; milliseconds. What a new length adds is given as its median and its most.\n")
    header = ["Layer", "First pass", "One length", "50 lengths", "Ratio", "A new length adds", "In a new bucket"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
