"""How much of a short QLoRA fine-tune's gain survives a merge into 4 bits. It runs on a CPU in minutes."""

import argparse
import copy
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bnb_core
import bnb_core.hf
import harness

LENGTH, STEPS, HELD_OUT, CALIBRATION = 256, 30, 12, 32


@torch.no_grad()
def loss(model: torch.nn.Module, rows: torch.Tensor) -> float:
    return float(torch.stack([model.eval()(input_ids=each, labels=each).loss for each in rows.split(4)]).mean())


def fine_tuned(base: torch.nn.Module, rows: torch.Tensor, folder: Path) -> peft.PeftModel:
    if folder.exists():
        return peft.PeftModel.from_pretrained(base, folder)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4)
    for batch in rows.split(2)[:STEPS]:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to fine-tune on; its end is held out")
    parser.add_argument("adapter", type=Path, help="where the adapter is saved, or is read from if it exists")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8"), verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH], device=device).view(-1, LENGTH)
    training, held_out = (each[torch.randperm(len(each))] for each in rows.tensor_split([len(rows) * 4 // 5]))
    held_out = held_out[:HELD_OUT]

    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)  # most CPUs are slow in 16 bits
    before = loss(bnb_core.quantize(base, device=device), held_out)
    model = fine_tuned(base, training, options.adapter)
    losses = {"Before the fine-tune": before, "With the adapter": (after := loss(model, held_out))}
    losses["peft's `merge_and_unload`"] = loss(copy.deepcopy(model).merge_and_unload(), held_out)
    losses["`merge`"] = loss(bnb_core.hf.merge(copy.deepcopy(model)).float(), held_out)
    merged = bnb_core.hf.merge(model, dtype=torch.float32, bits=4, calibration=training[:CALIBRATION].split(8))
    losses["`merge(bits=4)`"] = loss(merged, held_out)
    harness.print_table(
        ["Model", "Held-out loss", "Gain kept"],
        [(name, f"{each:.3f}", f"{(before - each) / (before - after):.0%}") for name, each in losses.items()],
    )


if __name__ == "__main__":
    main()
