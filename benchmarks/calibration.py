"""On a GPU: the search's time beside plain quantizing's, and calibration's time and memory on Llama-8B-shaped blocks.

The model has random weights and stays on the CPU, as with `quantize(model, device="cuda", method="calibrated")`.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import bnb_core
import harness
from bnb_core import functional as F

BLOCKS_IN_ALL, VOCABULARY = 32, 128256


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


def llama(depth: int) -> torch.nn.Module:
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=depth, **shape)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu()


def calibration(model: torch.nn.Module, sequences: int) -> None:
    """Finished blocks wait on the CPU, so the peak does not depend on the depth."""
    batches, depth = torch.randint(VOCABULARY, (sequences, 2048)).split(2), model.config.num_hidden_layers
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    bnb_core.quantize(model, method="calibrated", calibration=batches, device="cuda")
    torch.cuda.synchronize()
    each = (time.perf_counter() - start) / depth
    figures = each, each * BLOCKS_IN_ALL / 60, torch.cuda.max_memory_reserved() / 1e9
    harness.print_table(
        ["Blocks", "Tokens", "Seconds for each", f"Minutes for {BLOCKS_IN_ALL}", "Peak GB reserved"],
        [(depth, f"{sequences} × 2048", *(f"{figure:.1f}" for figure in figures))],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--sequences", type=int, default=128)
    options = parser.parse_args()
    print(harness.card())
    search()
    calibration(llama(options.blocks), options.sequences)


if __name__ == "__main__":
    main()
