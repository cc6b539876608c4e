"""Times `Linear8bitLt` (threshold 6, float16) on a GPU, beside a float16 `nn.Linear` and bitsandbytes."""

import functools
import itertools

import torch

import harness

N, K = 14336, 4096
# Input rows, and how many columns hold an outlier.
CASES = [
    *itertools.product((1, 16), (0, 8, 48, K)),
    *((m, 8) for m in (32, 64, 128, 512)),
    *((4096, outliers) for outliers in (0, 8, 48, 256, K)),
]


def make_input(m, outliers):
    x = torch.randn(m, K, dtype=torch.float16, device="cuda").clamp_(-5, 5)
    x[:, torch.randperm(K)[:outliers]] += 20
    return x


def wall_time(layers, x):
    turns = itertools.cycle(layers)
    return harness.wall_time(lambda: next(turns)(x), *((40, 15) if len(x) < 4096 else (10, 5)))


def gpu_time(layers, x):
    return harness.gpu_time([functools.partial(layer, x) for layer in layers * (4 if len(x) < 512 else 1)])


@torch.no_grad()
def measure(library):
    torch.manual_seed(0)
    dense = [
        torch.nn.Linear(K, N, bias=False, dtype=torch.float16, device="cuda")
        for _ in range(harness.copies_for_cold_cache(N * K))
    ]
    layers = [harness.int8_layer(library, layer.weight.data) for layer in dense]
    results = []
    for m, outliers in CASES:
        x = make_input(m, outliers)
        error = harness.relative_error(layers[0](x), x.double() @ dense[0].weight.double().T)
        result = {"wall": wall_time(layers, x), "error": error}
        if library.__name__ == "bnb_core":  # bitsandbytes waits for the GPU, so a graph cannot hold it
            result |= {"gpu": gpu_time(layers, x), "dense": gpu_time(dense, x)}
        results.append(result)
    return results


def main():
    ours, theirs = harness.measure_both(harness.parser(__doc__).parse_args(), measure)
    print(f"{harness.card()}; {N}×{K}; times in µs\n")
    header = ["m", "Outlier columns", "GPU time", "float16 GPU time", "Wall time", "Error"]
    rows = [
        [*case, *(f"{result[key]:.1f}" for key in ("gpu", "dense", "wall")), f"{result['error']:.2%}"]
        for case, result in zip(CASES, ours, strict=True)
    ]
    if theirs:
        header += ["bitsandbytes wall time", "Its error", "Speed-up"]
        for row, mine, other in zip(rows, ours, theirs, strict=True):
            row += [f"{other['wall']:.0f}", f"{other['error']:.2%}", f"{other['wall'] / mine['wall']:.1f}×"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
