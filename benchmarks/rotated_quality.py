"""What `optimize(model, int8=True)` changes in a real model: its predictions, its LoRA gradients, and a fine-tune.

The text is Python's language reference. On a CPU, the reference backend computes what the GPU's kernels do.
"""

import argparse
import copy
import functools
from contextlib import nullcontext
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import bnb_core
import harness
from bnb_core.backends import Backend, using

LENGTH, HELD_OUT, BATCH = 256, 32, 4


class Remembering(Backend):
    """The reference, for any number of rows. Decoding each weight once gives the same results in far less time."""

    fewest_rotated_rows = 1

    def __init__(self):
        self.known = {}

    def _once(self, weight, form, compute):
        if (key := (weight.packed.data_ptr(), form)) not in self.known:
            self.known[key] = weight, compute()
        return self.known[key][1]

    def dequantize_4bit(self, weight, out):
        def decode():
            Backend.dequantize_4bit(self, weight, out)
            return out.clone()

        out.copy_(self._once(weight, (out.dtype, out.shape), decode))

    def rotate_4bit(self, weight, transposed):
        return self._once(weight, transposed, functools.partial(Backend().rotate_4bit, weight, transposed))


def adapted(base, int8):
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return bnb_core.optimize(get_peft_model(copy.deepcopy(base), config), int8=int8, compiler=None)


def gradient(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).double()


def compare(model, held_out):
    """The model with int8 products against itself with exact ones, in float32."""
    divergences, cosines = [], []
    for tokens in held_out[: 2 * BATCH].split(BATCH):
        logs, gradients = [], []
        for int8 in True, False:
            gradients.append(gradient(bnb_core.optimize(model, int8=int8, compiler=None), tokens))
            with torch.no_grad():
                logs.append(model(tokens).logits.flatten(0, 1).log_softmax(1))
        divergences.append(torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True))
        cosines.append(torch.cosine_similarity(*gradients, 0))
    return f"{torch.stack(divergences).mean():.4f}", f"{torch.stack(cosines).mean():.4f}"


@torch.no_grad()
def held_out_loss(model, held_out, int8):
    bnb_core.optimize(model, int8=int8, compiler=None)
    return f"{torch.stack([model(each, labels=each).loss for each in held_out.split(BATCH)]).mean():.4f}"


def fine_tune(model, batches):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for step, tokens in enumerate(batches):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=300)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    # Python's help topics quote one another, so keep each paragraph once.
    text = " ".join(dict.fromkeys(" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    sequences = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    held_out, training = sequences[torch.randperm(len(sequences))].to(device).tensor_split([HELD_OUT])
    # A GPU's steps need enough tokens to take the int8 product.
    batches = training[torch.randint(len(training), (options.steps, BATCH if device == "cuda" else 1))]
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    bnb_core.quantize(base, progress=False)

    rows = []
    for name, int8, steps in ("None", False, 0), ("int8", True, options.steps), ("Exact", False, options.steps):
        with using(Remembering(), "cpu") if device == "cpu" else nullcontext():
            model = adapted(base, int8)
            if steps:
                fine_tune(model, batches)
            losses = [held_out_loss(model, held_out, each) for each in (False, True)]
            rows.append([name, *losses, *compare(model, held_out)])
            print(*rows[-1], flush=True)
    harness.print_table(["Fine-tune", "Held-out loss", "With int8", "KL divergence", "Cosine of gradients"], rows)


if __name__ == "__main__":
    main()
