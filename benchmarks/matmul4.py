"""The speed of the 4-bit product against the number of rows m: GPU time, with a cold L2 cache."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType

import torch

import harness
from products import Weights

LARGE = [(14336, 4096), (4096, 14336), (18944, 3584), (28672, 8192)]
SMALL = [(4096, 4096), (1024, 4096)]
# From Llama 2 7B and 13B, Gemma 2 9B, Phi-3 mini, Qwen2.5 1.5B and Falcon 7B.
OTHER = [(11008, 4096), (5120, 13824), (3584, 14336), (9216, 3072), (8960, 1536), (18176, 4544)]
ROWS = [1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
FEWER_ROWS = [1, 4, 16, 32, 64, 128, 512]
ODD_ROWS = [1, 3, 7, 16, 24, 48, 100, 200, 300, 600, 1100, 2500]
PATHS = {
    "without programmatic dependent launch": lambda backend: backend.limited(dependent_launch=False),
    "portable path, 99 KB": lambda backend: backend.with_route("portable"),
    "path before sm_75": lambda backend: backend.with_route("general"),
}
FORMATS = {
    "fp16": {"dtype": torch.float16},
    "FP4": {"quant_type": "fp4"},
    "plain scales": {"compress_statistics": False},
    "block size 128": {"blocksize": 128},
}

# Microseconds, by candidate and then by shape, for each of ROWS (or of FEWER_ROWS, or of ODD_ROWS).
Times = dict[str, dict[str, list[float]]]


def _name(shape: tuple[int, int]) -> str:
    return "×".join(map(str, shape))


def _in_turns(timers: Mapping[str, Callable[[int], float]]) -> dict[str, list[float]]:
    """Long products lower the GPU's clock, so the candidates run in one order and then in the other."""
    times = {name: [0.0] * len(ROWS) for name in timers}
    for at, m in enumerate(ROWS):
        for name in (*timers, *reversed(list(timers))):
            times[name][at] += timers[name](m) / 2
    harness.rest()
    return times


def _transposed(weights: Weights) -> dict[str, list[float]]:
    from bnb_core.backends import backend_for, using

    def by_gemm(m: int) -> float:
        with using(gemm, "cuda"):
            return weights.transposed_time(m)

    gemm, dense = backend_for(weights.dense).with_route("gemm"), partial(weights.dense_time, transposed=True)
    return _in_turns({"transposed": weights.transposed_time, "transposed bf16": dense, "transposed by GEMM": by_gemm})


def _forced_paths(weights: Weights) -> dict[str, list[float]]:
    from bnb_core.backends import backend_for, using

    backend = backend_for(weights.dense)
    times = {}
    for name, lesser in PATHS.items():
        with using(lesser(backend), "cuda"):
            times[name] = [weights.time(m, replays=3) for m in FEWER_ROWS]
    return times


def measure(library: ModuleType, humming: bool = False) -> Times:
    ours, times = library.__name__ == "bnb_core", {}

    def record(shape: tuple[int, int], candidates: dict[str, list[float]]) -> None:
        for candidate, values in candidates.items():
            times.setdefault(candidate, {})[_name(shape)] = values

    for shape in LARGE + SMALL:
        weights = Weights(library, *shape)
        timers = {"NF4": weights.time, "bf16": weights.dense_time}
        if ours and humming and shape in LARGE:
            timers["Humming"] = weights.humming_time
        record(shape, _in_turns(timers))
        if ours:
            record(shape, {"tinygemm": [weights.tinygemm_time(m) for m in ROWS if m <= 128]})
    if ours:
        for shape in LARGE:
            weights = Weights(library, *shape)
            record(shape, _transposed(weights) | _forced_paths(weights))
            for name, options in FORMATS.items():
                weights = Weights(library, *shape, **options)
                record(shape, {name: [weights.time(m, replays=3) for m in FEWER_ROWS]})
        for shape in LARGE[:1] + OTHER:
            weights = Weights(library, *shape)
            record(shape, {"odd": [weights.dense_time(m) / weights.time(m, replays=3) for m in ODD_ROWS]})
            harness.rest()
    return times


def _speed(times: dict[str, list[float]], baseline: dict[str, list[float]]) -> list[float]:
    """Over the baseline, as the geometric mean over the large shapes."""
    ratios = [[b / t for t, b in zip(times[name], baseline[name], strict=False)] for name in map(_name, LARGE)]
    return [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]


def _print(title: str, columns: Sequence[int], rows: dict[str, list[float]], digits: int) -> None:
    cells = [(name, *(f"{v:.{digits}f}" for v in row), *[""] * (len(columns) - len(row))) for name, row in rows.items()]
    harness.print_table([title, f"m = {columns[0]}", *map(str, columns[1:])], cells)


def _memory_limit(dense: dict[str, list[float]]) -> list[float]:
    """The speed of just moving the operands, at the best rate that any bf16 product reached."""
    rate = max(2 * n * k / min(dense[_name((n, k))]) for n, k in LARGE)
    least = {_name((n, k)): [(n * k * 33 / 64 + 2 * m * (n + k)) / rate for m in ROWS] for n, k in LARGE}
    return _speed(least, dense)


def plot(speeds: dict[str, list[float]], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for name, values in speeds.items():
        style = {"bf16 cuBLAS": "k-", "memory limit": "k:"}.get(name, "o-")
        axes.plot(ROWS[: len(values)], values, style, label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ROWS, map(str, ROWS))
    axes.set(xlabel="rows of input, m", ylabel="speed over bf16 cuBLAS", ylim=(0, 4.5), title=harness.card())
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--plot", metavar="FILE", help="also draw speed against m (needs matplotlib)")
    parser.add_argument("--humming", action="store_true", help="also time Humming (pip install humming-kernels)")
    options = parser.parse_args()
    ours, theirs = harness.measure_both(options, partial(measure, humming=options.humming))
    dense = ours["bf16"]
    candidates = {"bnb-core": ours["NF4"], **({"Humming": ours["Humming"]} if options.humming else {})}
    candidates |= {"bitsandbytes": theirs["NF4"]} if theirs else {}
    candidates |= {"tinygemm": ours["tinygemm"], "bf16 cuBLAS": dense}
    speeds = {name: _speed(times, dense) for name, times in candidates.items()} | {"memory limit": _memory_limit(dense)}

    print(harness.card())
    _print("Speed over bf16", ROWS, speeds, 2)
    each = {f"{shape}, {name}": times[shape] for shape in dense for name, times in candidates.items() if shape in times}
    _print("Microseconds", ROWS, each, 1)
    backward = {"bnb-core": ours["transposed"], "dequantize, then cuBLAS": ours["transposed by GEMM"]}
    _print(
        "Transposed, over bf16", ROWS, {name: _speed(backward[name], ours["transposed bf16"]) for name in backward}, 2
    )
    fewer = {shape: [times[ROWS.index(m)] for m in FEWER_ROWS] for shape, times in dense.items()}
    _print("Speed over bf16", FEWER_ROWS, {name: _speed(ours[name], fewer) for name in (*PATHS, *FORMATS)}, 2)
    _print("Speed over bf16", ODD_ROWS, ours["odd"], 2)
    if options.plot:
        plot(speeds, options.plot)


if __name__ == "__main__":
    main()
