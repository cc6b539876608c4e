"""The peak memory of `bnb-core quantize`, for a random Llama and for one that is ten times as deep. It needs Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
_IMPORTS = "import bnb_core.cli.jobs, transformers; transformers.LlamaForCausalLM, transformers.AutoTokenizer"


def save(folder: str, depth: int, width: int) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    shape = {name: size * width // BLOCK["hidden_size"] for name, size in BLOCK.items()}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=depth, **shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({each: i for i, each in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def peak(*arguments: object) -> float:
    """The most MB that a Python process had resident, mapped files included.

    A child starts from its parent's figure, so this process imports no torch.
    """
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_maxrss * 1024 / 1e6


def measure(options: argparse.Namespace, depth: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        peak(__file__, "--save", model, "--depth", depth, "--width", options.width)
        size = sum(file.stat().st_size for file in model.iterdir()) / 1e6
        for method in options.methods:
            text = ["--calibration", __file__, "--samples", 4, "--length", 64] * (method == "calibrated")
            command = "quantize", model, Path(folder, method), "--method", method, "--device", options.device
            print(f"| {depth} | {size:.0f} | {method} | {peak('-m', 'bnb_core', *command, *text):.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, nargs="+", default=[3, 30])
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 512; Llama 3 8B has 4096")
    parser.add_argument("--methods", nargs="+", default=["search", "calibrated"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--save", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.save:
        save(options.save, options.depth[0], options.width)
        return
    print("| Blocks | Model, MB | Method | Peak MB |\n| --- | --- | --- | --- |", flush=True)
    for depth in options.depth:
        measure(options, depth)
    print(f"\nThe imports alone take {peak('-c', _IMPORTS):.0f} MB.")


if __name__ == "__main__":
    main()
