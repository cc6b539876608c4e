"""Fine-tune a pretrained encoder to fill in masked words of Python's manual, with torch's AdamW and with ours."""

import argparse
from functools import partial
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import harness
from bnb_core.optim import AdamW8bit

BATCH, LENGTH, HELD_OUT, LEARNING_RATE = 32, 128, 96, 3e-4
RUNS = {
    "torch.optim.AdamW, float32": (torch.optim.AdamW, torch.float32),
    "AdamW8bit, float32": (AdamW8bit, torch.float32),
    "AdamW8bit, bfloat16": (AdamW8bit, torch.bfloat16),
    "AdamW8bit, bfloat16, stochastic rounding": (partial(AdamW8bit, stochastic_rounding=True), torch.bfloat16),
}


def passages(tokenizer, device):
    """Rows of tokens, shuffled. The manual repeats some paragraphs, which must not also be held out."""
    paragraphs = list(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))
    tokens = torch.tensor([token for row in tokenizer(paragraphs, verbose=False).input_ids for token in row])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(device)


def masked_loss(model, rows, mask_token, seed):
    masked = (torch.rand(rows.shape, generator=torch.Generator().manual_seed(seed)) < 0.15).to(rows.device)
    with torch.autocast(rows.device.type, torch.bfloat16):
        return model(rows.masked_fill(masked, mask_token), labels=rows.masked_fill(~masked, -100)).loss


def finetune(options, make_optimizer, dtype, rows, mask_token):
    """The held-out loss, by step."""
    torch.manual_seed(0)
    # Loading as bfloat16 gives every run the same start.
    model = AutoModelForMaskedLM.from_pretrained(options.model, dtype=torch.bfloat16).to(rows.device, dtype)
    optimizer = make_optimizer(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / options.steps))
    batches = torch.randint(HELD_OUT, len(rows), (options.steps, BATCH)).to(rows.device)
    curve = {}
    for step, batch in enumerate(batches, start=1):
        masked_loss(model.train(), rows[batch], mask_token, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0 or step == options.steps:
            with torch.no_grad():
                curve[step] = float(masked_loss(model.eval(), rows[:HELD_OUT], mask_token, 0))
    return curve


def plot(curves, path):
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for (name, curve), style in zip(curves.items(), ("-", "--", "-.", ":"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.set(xlabel="Step", ylabel="Held-out loss")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--plot", metavar="FILE", help="draw the curves there")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = passages(tokenizer, options.device)
    curves = {name: finetune(options, *run, rows, tokenizer.mask_token_id) for name, run in RUNS.items()}
    finals = {name: curve[options.steps] for name, curve in curves.items()}
    baseline = next(iter(finals.values()))
    harness.print_table(
        ["Optimizer and parameters", "Final held-out loss", "Against torch"],
        ([name, f"{loss:.3f}", f"{loss / baseline - 1:+.1%}"] for name, loss in finals.items()),
    )
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
