"""The 4-bit and blockwise operations at 14336×4096 (NF4, nested scales, bf16), beside bitsandbytes."""

from collections.abc import Callable
from types import ModuleType

import torch

import harness
from products import Weights

N, K = 14336, 4096


def _training(library: ModuleType, rows: int) -> tuple[float, float]:
    """Wall microseconds and peak megabytes of a layer's forward and backward."""
    layer = library.nn.LinearNF4(K, N, bias=False, compute_dtype=torch.bfloat16, device="cuda").cuda()
    x = torch.randn(rows, K, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn(rows, N, device="cuda", dtype=torch.bfloat16)

    def step() -> object:
        return torch.autograd.grad(layer(x), x, grad)

    time = harness.wall_time(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return time, (torch.cuda.max_memory_allocated() - before) / 1e6


@torch.no_grad()
def _host_times(library: ModuleType) -> tuple[float, float]:
    """Of a small `Linear4bit` and of `nn.Linear`, in turns, since the host's speed drifts."""
    x = torch.randn(1, 256, device="cuda", dtype=torch.bfloat16)
    layers = [kind(256, 256).to("cuda", torch.bfloat16) for kind in (library.nn.LinearNF4, torch.nn.Linear)]
    rounds = [[harness.host_time(lambda layer=layer: layer(x), rounds=3) for layer in layers] for _ in range(5)]
    quantized, dense = (sorted(times)[2] for times in zip(*rounds, strict=True))
    return quantized, dense


def _rotating(operation: Callable[..., object], operands: list[tuple[object, ...]]) -> list[Callable[[], object]]:
    return [lambda arguments=arguments: operation(*arguments) for arguments in operands]


def measure(library: ModuleType) -> dict[str, float]:
    F, weights, results = library.functional, Weights(library, N, K), {}
    for m in (1, 4, 16):
        results[f"Product, m = {m}, GPU µs"] = weights.time(m)
    results["Product, worst relative error at m = 1 to 4096, %"] = 100 * max(weights.error(4**i) for i in range(7))

    dense = weights.dense
    results["4-bit quantize, wall µs"] = harness.wall_time(
        lambda: F.quantize_4bit(dense, quant_type="nf4", compress_statistics=True)
    )
    results["4-bit dequantize, GPU µs"] = harness.gpu_time(_rotating(F.dequantize_4bit, weights.copies))
    results["8-bit quantize, wall µs"] = harness.wall_time(lambda: F.quantize_blockwise(dense))
    blockwise = [F.quantize_blockwise(dense) for _ in range(harness.copies_for_cold_cache(N * K))]
    results["8-bit dequantize, GPU µs"] = harness.gpu_time(_rotating(F.dequantize_blockwise, blockwise))

    results["Small `Linear4bit`, host µs"], results["Small `nn.Linear`, host µs"] = _host_times(library)
    for rows in (512, 4096):
        name = f"Forward and backward, {rows} rows"
        results[f"{name}, wall µs"], results[f"{name}, peak MB"] = _training(library, rows)
    return results


def main() -> None:
    ours, theirs = harness.measure_both(harness.parser(__doc__).parse_args(), measure)
    print(harness.card())
    rows = [
        (name, f"{value:.4g}", *((f"{theirs[name]:.4g}", f"{theirs[name] / value:.2f}") if theirs else ("", "")))
        for name, value in ours.items()
    ]
    harness.print_table(["Work", "bnb-core", "bitsandbytes", "Ratio"], rows)


if __name__ == "__main__":
    main()
