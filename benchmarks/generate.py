"""Times eager `generate` on layers as wide as Llama-8B's, in bfloat16, NF4 and int8, beside bitsandbytes.

The weights are random. Decoding one sequence is bound by the host, so this measures the layers' Python and launches.
"""

import copy
import logging
import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import harness

CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 8,
    "vocab_size": 32000,
}
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 16, 24, 15


def converted(model, library, make_layer):
    """A copy of the model with every linear layer replaced but the output head."""
    model = copy.deepcopy(model)
    for parent in list(model.model.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear:
                setattr(parent, name, make_layer(library, child.weight.data))
    return model.eval()


def milliseconds_per_token(model, prompt):
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / NEW_TOKENS


def measure(library):
    logging.disable(logging.WARNING)  # bitsandbytes logs every cast of bfloat16, which would count against it
    torch.manual_seed(0)
    with torch.device("cuda"):
        dense = LlamaForCausalLM(LlamaConfig(**CONFIG)).bfloat16().eval()
        prompt = torch.randint(1, CONFIG["vocab_size"], (1, PROMPT_TOKENS))
    models = {
        "bfloat16": dense,
        "NF4": converted(dense, library, harness.nf4_layer),
        "int8": converted(dense, library, harness.int8_layer),
    }
    # The formats take turns, so that a slow spell of the host hits them all. The first round warms up.
    rounds = [
        {name: milliseconds_per_token(model, prompt) for name, model in models.items()} for _ in range(ROUNDS + 1)
    ]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in models}


def main():
    ours, theirs = harness.measure_both(harness.parser(__doc__).parse_args(), measure)
    print(f"{harness.card()}; {CONFIG['num_hidden_layers']} layers, batch 1\n")
    header = ["Format", "ms per token", "Tokens per second", "Against bfloat16"]
    rows = [[name, f"{ms:.2f}", f"{1e3 / ms:.0f}", f"{ours['bfloat16'] / ms:.2f}×"] for name, ms in ours.items()]
    if theirs:
        header += ["bitsandbytes ms per token", "Speed-up"]
        for row, name in zip(rows, ours, strict=True):
            row += [f"{theirs[name]:.2f}", f"{theirs[name] / ours[name]:.2f}×"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
