"""Time and peak memory at a usual size and at ten times that. Linear growth gives ratios of 10 or less."""

from collections.abc import Callable

import torch

import harness
from bnb_core import functional as F
from bnb_core import optim
from bnb_core.ops.matmul8 import int8_linear

N, K, TIMES = 14336, 4096, 10


def operations(n: int) -> dict[str, Callable[[], object]]:
    weight = torch.randn(n, K, device="cuda", dtype=torch.bfloat16)
    packed, state = F.quantize_nf4(weight, compress_statistics=True)
    codes, scales, _ = F.int8_vectorwise_quant(weight)
    param = torch.nn.Parameter(weight.clone())
    param.grad = weight
    few, many = weight[:16], weight[:4096]
    return {
        "4-bit quantize": lambda: F.quantize_nf4(weight, compress_statistics=True),
        "4-bit dequantize": lambda: F.dequantize_4bit(packed, state),
        "8-bit quantize": lambda: F.quantize_blockwise(weight),
        "4-bit product, m = 16": lambda: F.matmul_4bit(few, packed, state),
        "4-bit product, m = 4096": lambda: F.matmul_4bit(many, packed, state),
        "int8 product, m = 16": lambda: int8_linear(few, codes, scales, None, 6.0),
        "int8 product, m = 4096": lambda: int8_linear(many, codes, scales, None, 6.0),
        "`AdamW8bit` step": optim.AdamW8bit([param]).step,
    }


def measure(call: Callable[[], object]) -> tuple[float, float]:
    """Wall microseconds, and the megabytes that a first call takes, which for an optimizer include its state."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak = torch.cuda.max_memory_allocated() - before
    return harness.wall_time(call, calls=10, rounds=3), peak / 1e6


def main() -> None:
    # torch's GEMM takes its workspace once, which would count against the smaller size.
    torch.nn.functional.linear(*torch.ones(2, 64, 64, device="cuda", dtype=torch.bfloat16))
    usual, large = ({name: measure(call) for name, call in operations(n).items()} for n in (N, TIMES * N))
    rows = [[name] for name in usual]
    for row in rows:
        for small, big in zip(usual[row[0]], large[row[0]], strict=True):
            row += f"{small:.4g}", f"{big:.4g}", f"{big / small:.1f}"
    print(f"{harness.card()}; weights of {N}×{K} and {TIMES * N}×{K}")
    harness.print_table(["Work", "Wall µs", f"At {TIMES}×", "Ratio", "Peak MB", f"At {TIMES}×", "Ratio"], rows)


if __name__ == "__main__":
    main()
