"""The Triton backend, beside the reference that it replaces and bitsandbytes. It needs bnb-triton installed."""

import statistics
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

import harness
from optimizers import milliseconds, parameters
from products import Weights

SHAPES = [(14336, 4096), (4096, 14336), (18944, 3584), (28672, 8192)]
ROWS = [1, 4, 16, 32, 64, 128, 512, 4096]
STEPS = {"15 × 4096×4096": [(4096, 4096)] * 15, "448 × 16×4096": [(16, 4096)] * 448}


def _quick(call: Callable[[], object]) -> float:
    """For the reference, whose calls take milliseconds."""
    return harness.wall_time(call, calls=1, rounds=1)


def _products(library: ModuleType, is_reference: bool) -> dict[str, list[list[float]]]:
    """For each shape, the microseconds of NF4 and of bf16 at each of ROWS."""
    found = {}
    for n, k in SHAPES:
        weights = Weights(library, n, k)
        harness.rest()
        if is_reference:
            found[f"{n}×{k}"] = [
                [_quick(partial(library.matmul_4bit, weights.input(m), *weights.copies[0])) for m in ROWS]
            ]
        else:
            pairs = [(weights.time(m, replays=3), weights.dense_time(m)) for m in ROWS]
            found[f"{n}×{k}"] = [list(each) for each in zip(*pairs, strict=True)]
        del weights
        torch.cuda.empty_cache()
    return found


@torch.no_grad()
def _others(library: ModuleType, is_reference: bool) -> dict[str, float]:
    F, dense = library.functional, torch.randn(SHAPES[0], device="cuda", dtype=torch.bfloat16)
    four = partial(F.quantize_4bit, dense, quant_type="nf4", compress_statistics=True)
    int8, small = harness.int8_layer(library, dense), harness.nf4_layer(library, dense[:256, :256].clone())
    x = torch.randn(2048, dense.shape[1], device="cuda", dtype=torch.float16)
    calls = {
        "4-bit quantize": four,
        "4-bit dequantize": partial(F.dequantize_4bit, *four()),
        "8-bit quantize": partial(F.quantize_blockwise, dense),
        "8-bit dequantize": partial(F.dequantize_blockwise, *F.quantize_blockwise(dense)),
        "`Linear8bitLt`, 1 row": partial(int8, x[:1]),
        "`Linear8bitLt`, 2048 rows": partial(int8, x),
        "`Linear4bit` of 256×256, 1 row": partial(small, dense[:1, :256].clone()),
    }
    harness.rest()
    found = {name: (_quick if is_reference else harness.wall_time)(call) for name, call in calls.items()}
    for name, shapes in STEPS.items():
        optimizer = library.optim.AdamW8bit(parameters(shapes, torch.bfloat16))
        found[f"`AdamW8bit` step, {name}"] = 1e3 * milliseconds(optimizer, rounds=1 if is_reference else 5)
    return found


def _measure(library: ModuleType, is_reference: bool = False) -> dict:
    return {"products": _products(library, is_reference), "others": _others(library, is_reference)}


def measure(library: ModuleType) -> dict[str, dict]:
    if library.__name__ != "bnb_core":
        return {"bitsandbytes": _measure(library)}
    from bnb_core.backends import open_backend, using

    found = {}
    for name in "triton", "reference":
        with using(open_backend(name, torch.device("cuda", 0)), "cuda"):
            found[name] = _measure(library, name == "reference")
    return found


def report(found: dict[str, dict]) -> None:
    dense = {shape: times[1] for shape, times in found["triton"]["products"].items()}
    speeds, each = [], []
    for name, results in found.items():
        ratios = [[b / t for b, t in zip(dense[s], times[0], strict=True)] for s, times in results["products"].items()]
        speeds.append([name, *(f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))])
        each += ([f"{s}, {name}", *(f"{t:.1f}" for t in times[0])] for s, times in results["products"].items())
    each += ([f"{shape}, bf16", *(f"{t:.1f}" for t in times)] for shape, times in dense.items())
    header = f"m = {ROWS[0]}", *map(str, ROWS[1:])
    print(harness.card())
    harness.print_table(["Speed over bf16", *header], speeds)
    harness.print_table(["Microseconds", *header], sorted(each))
    rows = ([work, *(f"{each['others'][work]:.0f}" for each in found.values())] for work in found["triton"]["others"])
    harness.print_table(["Wall microseconds", *found], rows)


if __name__ == "__main__":
    ours, theirs = harness.measure_both(harness.parser(__doc__).parse_args(), measure)
    report(ours | (theirs or {}))
