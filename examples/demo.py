"""Quantize a small language model to 4 bits and generate text with it, on a GPU if there is one."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bnb_core


def megabytes(model: torch.nn.Module) -> float:
    """The size of the weights with their scales, counting tied ones once."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="Explain in two sentences why the sky is blue.")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    device = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
    parser.add_argument("--device", default=device)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    before = megabytes(model)

    bnb_core.quantize(model, device=args.device)
    if model.device.type == "cuda":
        bnb_core.optimize(model)

    chat = [{"role": "user", "content": args.prompt}]
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        prompt = tokenizer(args.prompt, return_tensors="pt")
    prompt = prompt.to(args.device)
    model.generate(**prompt, max_new_tokens=2, do_sample=False)  # the first call loads or compiles kernels
    start = time.perf_counter()
    answer = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)[
        0, prompt.input_ids.shape[1] :
    ].tolist()
    seconds = time.perf_counter() - start

    plugin = bnb_core.backends.backend_for(prompt.input_ids).plugin
    path = f"kernels of the {plugin} plugin" if plugin else "the PyTorch reference"
    print(f"\n> {args.prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    print(f"Memory: {before:.0f} MB before, {megabytes(model):.0f} MB after")
    print(f"Speed:  {len(answer) / seconds:.1f} tokens per second ({len(answer)} tokens)")
    print(f"Path:   {path}, on {args.device}")


if __name__ == "__main__":
    main()
