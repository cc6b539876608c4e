"""The quality and the size of a real model under each method. It runs on a CPU in minutes.

Results gather in a JSON Lines file, so that a sweep can be run in parts. Plotting them needs matplotlib.
"""

import argparse
import copy
import json
from pathlib import Path

import torch

import bnb_core
import harness
from bnb_core.hf.streaming.original import Checkpoint
from bnb_core.hf.streaming.samples import Samples
from bnb_core.models.evaluation import stored_size
from bnb_core.models.methods import METHODS

LENGTH = 256
FORMATS = {
    "256-nested": {"blocksize": 256},
    "64-nested": {},
    "32-plain": {"blocksize": 32, "compress_statistics": False},
}


def batches(checkpoint: Checkpoint, path: str, count: int, with_logits: bool) -> list[dict]:
    """Rows from all over the first 100,000 tokens."""
    samples = Samples(checkpoint, path, 400, LENGTH, count * LENGTH)
    return samples.batches(samples.rows[:: len(samples.rows) // count][:count], with_logits=with_logits)


def measure(options: argparse.Namespace) -> None:
    checkpoint, device = Checkpoint(options.model), "cuda" if torch.cuda.is_available() else "cpu"
    original = checkpoint.load().to(device, torch.float32)  # most CPUs are slow in 16 bits
    calibration, held_out = (
        batches(checkpoint, options.calibration, options.rows, False),
        batches(checkpoint, options.text, 16, True),
    )
    for name in options.formats:
        for method in options.methods:
            data = calibration if method == "calibrated" else None
            model = bnb_core.quantize(copy.deepcopy(original), method=method, calibration=data, **FORMATS[name])
            size = stored_size(torch.nn.Module.to(copy.deepcopy(model), torch.bfloat16))
            # Decoding the weights once is quicker on a CPU, and gives the same products.
            found = vars(bnb_core.evaluate(bnb_core.dequantize(model), original, held_out, progress=False))
            case = {"model": options.model, "format": name, "method": method, "size": size}
            with options.results.open("a") as file:
                print(json.dumps(found | case), file=file)


def plot(results: list[dict], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for method in METHODS:
        points = sorted((each["size"] / 1e6, each["kl_divergence"]) for each in results if each["method"] == method)
        axes.plot(*zip(*points, strict=True), "o-", label=method)
    sizes = {each["format"]: each["size"] / 1e6 for each in results}
    axes.set_xticks(list(sizes.values()), [f"{size:.0f}-{name}".replace("-", "\n") for name, size in sizes.items()])
    axes.set(xlabel="Size in MB, and NF4's block size and scales", ylabel="KL divergence (lower is better)")
    axes.set(title=results[0]["model"].rpartition("/")[2], ylim=0)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("text", help="one of another kind, to measure on")
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=["64-nested"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rows", type=int, default=32, help=f"of {LENGTH} tokens, to calibrate on")
    parser.add_argument("--plot", metavar="PNG")
    options = parser.parse_args()
    if options.formats:
        measure(options)
    results = [
        each for each in map(json.loads, options.results.read_text().splitlines()) if each["model"] == options.model
    ]
    columns = "kl_divergence", "perplexity", "reference_perplexity", "top_token_agreement"
    rows = [
        (each["format"], each["method"], each["size"], *(f"{each[key]:.4g}" for key in columns)) for each in results
    ]
    harness.print_table(["Format", "Method", "Bytes", "KL", "Perplexity", "Unquantized", "Same top token"], rows)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
