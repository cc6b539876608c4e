"""On a GPU: the search's time beside plain quantizing's, and calibration's time and memory on Llama-8B-shaped blocks.

The model has random weights and stays on the CPU, as with `quantize(model, device="cuda", method="calibrated")`.
"""

import argparse
import time

import torch
from transformers import LlamaConfig, LlamaModel

import bnb_core
import harness
from bnb_core import functional as F

LAYERS_IN_ALL = 32


def search() -> None:
    rows = []
    for blocksize in 64, 4096:
        weights = [torch.randn(14336, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
        options, times, errors = {"blocksize": blocksize, "quant_type": "nf4", "compress_statistics": True}, [], []
        for function in F.quantize_4bit, F.search_4bit:
            times.append(harness.gpu_time([lambda x=x, f=function, o=options: f(x, **o) for x in weights]))
            errors.append(harness.relative_error(F.dequantize_4bit(*function(weights[0], **options)), weights[0]) ** 2)
        rows.append(
            (
                blocksize,
                *(f"{each:.0f}" for each in times),
                f"{times[1] / times[0]:.1f}",
                f"{errors[1] / errors[0]:.3f}",
            )
        )
    harness.print_table(["Block size", "Nearest, µs", "Search, µs", "Ratio", "Squared error's ratio"], rows)


def calibration(depth: int, sequences: int) -> None:
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaModel(LlamaConfig(vocab_size=128256, num_hidden_layers=depth, **shape)).cpu()
    torch.set_default_dtype(torch.float32)
    batches = torch.randint(128256, (sequences, 2048)).split(2)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    bnb_core.quantize(model, method="calibrated", calibration=batches, device="cuda")
    torch.cuda.synchronize()
    each = (time.perf_counter() - start) / depth
    # The finished blocks stay on the GPU, so those that a whole model has more are added.
    others = (LAYERS_IN_ALL - depth) * sum(tensor.nbytes for tensor in model.layers[0].state_dict().values())
    peak = torch.cuda.max_memory_reserved()
    harness.print_table(
        ["Blocks", "Tokens", "s for each", "Peak GB", "Minutes for 32", "GB for 32"],
        [
            (
                depth,
                f"{sequences} × 2048",
                *(f"{x:.1f}" for x in (each, peak / 1e9, each * LAYERS_IN_ALL / 60, (peak + others) / 1e9)),
            )
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--sequences", type=int, default=128)
    options = parser.parse_args()
    print(harness.card())
    search()
    calibration(options.blocks, options.sequences)


if __name__ == "__main__":
    main()
