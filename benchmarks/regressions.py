"""Times this bnb-core beside another version of it, which is installed with its plugin in the folder BASELINE.

A host's speed drifts by more than a change is allowed to cost, and two processes of one version differ too.
So several processes of each version stay alive, on the same cores, and take turns.
"""

import argparse
import functools
import gc
import itertools
import os
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from subprocess import PIPE, Popen
from types import SimpleNamespace

import torch

import bnb_core
import harness
from bnb_core import functional as F
from int8 import make_input
from optimizers import WORKLOADS, parameters
from products import Weights

N, K = 14336, 4096
Calls = Sequence[Callable[[], object]]
Worker = Popen[str]


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def product(m: int, n: int = N, k: int = K) -> Calls:
    weights, x = Weights(bnb_core, n, k), _noise(m, k)
    return [functools.partial(bnb_core.matmul_4bit, x, *each) for each in weights.copies]


def int8_product(m: int) -> Calls:
    layers = [harness.int8_layer(bnb_core, _noise(N, K)) for _ in range(harness.copies_for_cold_cache(N * K))]
    return [functools.partial(layer, make_input(m, 8)) for layer in layers]


def quantize_4bit(n: int = N, k: int = K) -> Calls:
    return [functools.partial(F.quantize_4bit, _noise(n, k), quant_type="nf4", compress_statistics=True)]


def quantize_8bit(n: int = N, k: int = K) -> Calls:
    return [functools.partial(F.quantize_blockwise, _noise(n, k))]


def dequantize_4bit(n: int = N, k: int = K) -> Calls:
    return [functools.partial(F.dequantize_4bit, *quantize_4bit(n, k)[0]()) for _ in range(8)]


def dequantize_8bit(n: int = N, k: int = K) -> Calls:
    return [functools.partial(F.dequantize_blockwise, *quantize_8bit(n, k)[0]()) for _ in range(8)]


def small_product() -> Calls:
    return [functools.partial(bnb_core.matmul_4bit, _noise(1, 256), *quantize_4bit(256, 256)[0]())]


def small_layer(kind: Callable[..., torch.nn.Module], **options: object) -> Calls:
    return [functools.partial(kind(256, 256, **options).to("cuda", torch.bfloat16).eval(), _noise(1, 256))]


def experts(tokens: int, count: int = 128, top_k: int = 8, hidden: int = 2048, inner: int = 768) -> Calls:
    """A block of Qwen3-30B-A3B's size."""
    up, down = (
        bnb_core.nn.GroupedLinear4bit(bnb_core.nn.Params4bit(_noise(count, *shape), quant_type="nf4")).to("cuda")
        for shape in ((2 * inner, hidden), (hidden, inner))
    )
    gating = SimpleNamespace(has_gate=True, _apply_gate=torch.nn.functional.glu)
    block, x = bnb_core.nn.Experts4bit(up, down, gating, None), _noise(tokens, hidden)
    routes = [torch.rand(tokens, count, device="cuda").topk(top_k) for _ in range(16)]
    return [functools.partial(block, x, chosen, weights) for weights, chosen in routes]


def training(rows: int, n: int = N, k: int = K) -> Calls:
    layer, x, grad = harness.nf4_layer(bnb_core, _noise(n, k)), _noise(rows, k).requires_grad_(), _noise(rows, n)
    return [torch.enable_grad()(lambda: torch.autograd.grad(layer(x), x, grad))]


def step(workload: str, name: str = "AdamW8bit") -> Calls:
    optimizer = getattr(bnb_core.optim, name)(parameters(WORKLOADS[workload], torch.bfloat16))
    optimizer.step()
    return [optimizer.step]


def _in_turn(calls: Calls) -> Callable[[], object]:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


CLOCKS: dict[str, Callable[[Calls], float]] = {
    "GPU": lambda calls: harness.gpu_time(calls, replays=5),
    "wall": lambda calls: harness.wall_time(_in_turn(calls), calls=10, rounds=3),
    "host": lambda calls: harness.host_time(calls[0], calls=100, rounds=3),
    "one call": lambda calls: harness.wall_time(calls[0], calls=1, rounds=7),
}
# What makes the calls, and the clocks that time them.
CASES: dict[str, tuple[Callable[[], Calls], Sequence[str]]] = {
    "Small `nn.Linear`": (lambda: small_layer(torch.nn.Linear), ["host"]),
    "Small `Linear4bit`": (lambda: small_layer(bnb_core.nn.LinearNF4), ["host"]),
    "Small `Linear8bitLt`": (
        lambda: small_layer(bnb_core.nn.Linear8bitLt, has_fp16_weights=False, threshold=6.0),
        ["host"],
    ),
    "Small `matmul_4bit`": (small_product, ["host"]),
    **{
        f"{size} {work.__name__}": (functools.partial(work, *shape), clocks)
        for work in (quantize_4bit, dequantize_4bit, quantize_8bit, dequantize_8bit)
        for size, shape, clocks in (("Small", (256, 256), ["host"]), ("Large", (N, K), ["GPU", "wall"]))
    },
    "Small forward and backward": (lambda: training(16, 256, 256), ["wall"]),
    **{f"Forward and backward, {rows} rows": (functools.partial(training, rows), ["wall"]) for rows in (512, 4096)},
    **{f"`AdamW8bit`, {each}": (functools.partial(step, each), ["one call", "GPU"]) for each in WORKLOADS},
    **{f"int8, m = {m}": (functools.partial(int8_product, m), ["GPU", "wall"]) for m in (1, 16, 128, 4096)},
    **{f"4-bit, m = {m}": (functools.partial(product, m), ["GPU"]) for m in (1, 16, 64, 128, 512, 4096)},
    **{f"4-bit, 4096×4096, m = {m}": (functools.partial(product, m, K), ["GPU"]) for m in (1, 32)},
    **{f"Experts, {tokens} token(s)": (functools.partial(experts, tokens), ["GPU", "wall"]) for tokens in (1, 64)},
}


@torch.no_grad()
def serve() -> None:
    """Answer each line, which names a case and a clock, with microseconds. An empty line frees the last case."""
    current, calls = "", None
    for line in sys.stdin:
        case, _, clock = line.strip().partition("\t")
        if case != current:
            current, calls = case, None
            gc.collect()
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            calls = CASES[case][0]() if case else None
        print(CLOCKS[clock](calls) if calls else 0, flush=True)


def start(baseline: str, processes: int) -> list[Worker]:
    """Workers of the baseline and of this version, alternating."""
    command = [sys.executable, __file__, baseline, "--worker"]
    return [
        Popen(command, env=harness.environment(folder), stdin=PIPE, stdout=PIPE, text=True, bufsize=1)
        for folder in (baseline, None) * processes
    ]


def ask(workers: Iterable[Worker], case: str = "", clock: str = "") -> list[float]:
    """These all work at once."""
    for worker in (workers := list(workers)):
        print(case, clock, sep="\t", file=worker.stdin)
    return [float(worker.stdout.readline()) for worker in workers]


def compare(workers: list[Worker], cases: Iterable[str], rounds: int) -> Iterator[list[str]]:
    everywhere = os.sched_getaffinity(0)
    for case in cases:
        for clock in CASES[case][1]:
            _confine(workers, everywhere)
            ask(workers, case, clock)
            _confine(workers, sorted(everywhere)[-1:])
            orders = itertools.islice(itertools.cycle((1, -1)), rounds)  # neither version always comes first
            turns = [[ask([each], case, clock)[0] for each in workers[::order]][::order] for order in orders]
            pairs = [pair for times in turns for pair in zip(times[::2], times[1::2], strict=True)]
            low, change, high = statistics.quantiles([ours / theirs - 1 for theirs, ours in pairs])
            medians = (f"{statistics.median(times):.2f}" for times in zip(*pairs, strict=True))
            yield [case, clock, *medians, f"{change:+.1%}", f"{low:+.1%} to {high:+.1%}"]
    ask(workers)


def _confine(workers: list[Worker], cores: Iterable[int]) -> None:
    """This moves only their main threads."""
    for worker in workers:
        os.sched_setaffinity(worker.pid, cores)


HEADER = ["Work", "Time", "Baseline, µs", "This, µs", "Change", "Its quartiles"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", metavar="BASELINE")
    parser.add_argument("--only", default="", metavar="PATTERN", help="time the cases that match")
    parser.add_argument("--processes", type=int, default=3, help="of each version")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return serve()
    cases = [case for case in CASES if re.search(options.only, case)]
    print(harness.card())
    harness.print_table(HEADER, compare(start(options.baseline, options.processes), cases, options.rounds))


if __name__ == "__main__":
    main()
