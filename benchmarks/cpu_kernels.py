"""The CPU plugin's kernels against torch, llama.cpp, bitsandbytes and the reference, on one weight."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch.nn.functional import linear

import harness
from ggml import Ggml

Calls = Sequence[Callable[[], object]]
DTYPES = {"bf16": torch.bfloat16, "float32": torch.float32}


def milliseconds(candidates: dict[str, Calls], seconds: float) -> dict[str, float]:
    """The least time of one call. Candidates take turns, and each rotates through its calls, to keep caches cold."""
    least, turns = dict.fromkeys(candidates, float("inf")), {name: itertools.cycle(c) for name, c in candidates.items()}
    end = time.perf_counter() + seconds
    for number in itertools.count():
        if number >= 3 and time.perf_counter() > end:
            break
        for name, call in ((name, next(calls)) for name, calls in turns.items() for _ in range(2)):
            start = time.perf_counter()
            call()
            least[name] = min(least[name], 1e3 * (time.perf_counter() - start))
    return least


def random_weight(options: argparse.Namespace) -> torch.Tensor:
    """A few hundred rows, repeated, since llama.cpp quantizes slowly."""
    n, k = options.shape
    return (torch.randn(256, k, generator=torch.Generator().manual_seed(0)) / k**0.5).repeat(-(-n // 256), 1)[:n]


def copies(make: Callable[[], object], bytes_each: int) -> list:
    return [make() for _ in range(harness.copies_for_cold_cache(bytes_each))]


def upstream_products(library: ModuleType, options: argparse.Namespace) -> list[float]:
    """Through its layer, which repacks the weight for a fused kernel where the CPU has AVX-512 with BF16."""
    weight = random_weight(options).bfloat16()
    first = harness.nf4_layer(library, weight).eval()
    layers = [first, *(harness.nf4_layer(library, weight).eval() for _ in range(2))]
    inputs = [torch.randn(m, weight.shape[1]).bfloat16() for m in options.rows]
    return [
        milliseconds({"": [functools.partial(each, x) for each in layers]}, options.seconds / 4)[""] for x in inputs
    ]


def products(library: ModuleType, options: argparse.Namespace, upstream: list[float] | None) -> None:
    F, weight = library.functional, random_weight(options)
    ours = copies(lambda: F.quantize_nf4(weight, compress_statistics=True), weight.numel() // 2)
    dense = {
        name: copies(functools.partial(weight.to, each, copy=True), weight.nbytes) for name, each in DTYPES.items()
    }
    if ggml := options.ggml and Ggml(options.ggml):
        blocks = ggml.quantize(weight[:256]).repeat(-(-len(weight) // 256), 1)[: len(weight)]
        theirs = {
            repack: copies(functools.partial(ggml.weight, blocks, repack), blocks.nbytes) for repack in (False, True)
        }
    columns = []
    for m in options.rows:
        x, calls = torch.randn(m, weight.shape[1]), {}
        for name, dtype in DTYPES.items():
            calls[f"NF4, {name}"] = [functools.partial(F.matmul_4bit, x.to(dtype), *each) for each in ours]
        calls["NF4, bf16, int8=True"] = [functools.partial(call, int8=True) for call in calls["NF4, bf16"]]
        for repack, weights in theirs.items() if ggml else ():
            calls[f"llama.cpp{', repacked' * repack}"] = [ggml.product(each, x, len(weight)) for each in weights]
        for name, dtype in DTYPES.items():
            calls[f"torch, {name}"] = [functools.partial(linear, x.to(dtype), each) for each in dense[name]]
        exact = linear(x, weight)
        for name, each in calls.items():
            assert harness.relative_error(each[0](), exact) < 0.11, f"{name} is wrong"
        columns.append(milliseconds(calls, options.seconds))
    rows = {name: [column[name] for column in columns] for name in columns[0]}
    rows |= {"bitsandbytes, bf16": upstream} if upstream else {}
    header = ["Product, ms", *(f"m = {m}" for m in options.rows)]
    harness.print_table(header, [(name, *(f"{each:.2f}" for each in times)) for name, times in rows.items()])


def against_the_reference(library: ModuleType, options: argparse.Namespace) -> None:
    F, weight = library.functional, random_weight(options).bfloat16()
    packed, state = F.quantize_nf4(weight, compress_statistics=True)
    layer, work = harness.int8_layer(library, weight), {}
    work["Quantize to NF4"] = functools.partial(F.quantize_nf4, weight, compress_statistics=True)
    work["Search the scales"] = functools.partial(F.search_4bit, weight, compress_statistics=True)
    work["Dequantize"] = functools.partial(F.dequantize_4bit, packed, state, out=torch.empty_like(weight))
    work["Quantize to 8-bit blocks"] = functools.partial(F.quantize_blockwise, weight)
    for m in options.rows:
        x, v = (torch.randn(m, size).bfloat16() for size in reversed(weight.shape))
        work[f"int8 layer, m = {m}"] = functools.partial(layer, x)
        work[f"Transposed NF4, m = {m}"] = functools.partial(
            library.ops.matmul4.matmul4, v, state.weight(packed), None, True
        )

    def by_reference(call: Callable[[], object]) -> None:
        with library.backends.using(reference, "cpu"):
            call()

    reference, rows = library.backends.Backend(), []
    for name, call in work.items():
        times = milliseconds(
            {"ours": [call], "reference": [functools.partial(by_reference, call)]}, options.seconds / 4
        )
        rows.append((name, *(f"{each:.1f}" for each in times.values()), f"{times['reference'] / times['ours']:.1f}"))
    harness.print_table(["Work", "Plugin, ms", "Reference, ms", "Speed-up"], rows)


def steps(library: ModuleType, options: argparse.Namespace) -> None:
    makers = {
        "AdamW8bit": library.optim.AdamW8bit,
        "torch's fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    }
    rows = []
    for name, dtype in DTYPES.items():
        param = torch.nn.Parameter(random_weight(options).to(dtype))
        param.grad = torch.randn_like(param)
        times = milliseconds({each: [make([param]).step] for each, make in makers.items()}, options.seconds)
        rows.append((name, *(f"{each:.1f}" for each in times.values())))
    harness.print_table(["Step, ms", *makers], rows)


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--ggml", metavar="DIR", help="compare with the llama.cpp whose libggml-cpu is in DIR")
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096), metavar=("N", "K"))
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 16, 128))
    parser.add_argument("--seconds", type=float, default=4, help="for each comparison")
    parser.add_argument("--only", choices=("products", "reference", "steps"))
    options = parser.parse_args()
    if options.worker:
        harness.finish_worker(upstream_products(__import__(options.worker), options))

    import bnb_core

    backend = bnb_core.backends.open_backend("cpu", torch.device("cpu"))
    print(f"{backend.level}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    if options.only in (None, "products"):
        products(bnb_core, options, options.upstream and harness.in_own_process("bitsandbytes", options.upstream))
    if options.only in (None, "reference"):
        against_the_reference(bnb_core, options)
    if options.only in (None, "steps"):
        steps(bnb_core, options)


if __name__ == "__main__":
    main()
