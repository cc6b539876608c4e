"""Fine-tune a 4-bit language model with LoRA, on a GPU if there is one.

But for the call of `bnb_core.optimize`, this is ordinary transformers, peft and bitsandbytes code. With the
meta-package installed, it runs on bnb-core.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import bitsandbytes as bnb
import bnb_core

HELD_OUT = 4  # sequences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file to learn; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--output", type=Path, help="a folder to save the adapter in")
    device = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
    parser.add_argument("--device", default=device)
    parser.add_argument("--plain", action="store_true", help="leave out bnb_core.optimize, to compare")
    args = parser.parse_args()
    torch.manual_seed(0)

    # Python's help topics quote one another, so keep each paragraph once.
    reference = " ".join(dict.fromkeys(" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n")))
    text = args.text.read_text(encoding="utf-8") if args.text else reference
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    count = len(tokens) // args.length
    if count <= HELD_OUT:
        parser.error(f"the text has {len(tokens)} tokens, but needs {(HELD_OUT + 1) * args.length}; lower --length")
    sequences = tokens[: count * args.length].view(count, -1)[torch.randperm(count)].to(args.device)
    held_out, training = sequences[:HELD_OUT], sequences[HELD_OUT:]

    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    base = AutoModelForCausalLM.from_pretrained(
        args.model, quantization_config=nf4, dtype=dtype, device_map=args.device
    )
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.print_trainable_parameters()
    if not args.plain:
        bnb_core.optimize(model)
    optimizer = bnb.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=args.lr)

    @torch.no_grad()
    def evaluate() -> float:
        return float(model.eval()(held_out, labels=held_out).loss)

    before = evaluate()
    model.train()
    for step in range(1, args.steps + 1):
        batch = training[torch.randint(len(training), (args.batch,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.3f}")
    if not args.plain:
        print(bnb_core.explain(model, rows=args.batch * args.length))
    print(f"Held-out loss: {before:.3f} before, {evaluate():.3f} after")
    if args.output:
        model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
