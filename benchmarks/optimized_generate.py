"""Times transformers' `generate` after `bnb_core.optimize`, beside bfloat16 with a static cache, and unsloth.

The model has Llama 3 8B's shape and random weights. For experts, it has 12 blocks of Qwen3-30B-A3B's. Each variant
runs in a process of its own, one after another.
"""

import importlib
import os
import statistics
import tempfile
import time

import torch

import harness

SHAPE = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
    "num_hidden_layers": 32, "vocab_size": 128256, "max_position_embeddings": 8192,
}  # fmt: skip
MIXTURE = {
    "model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128,
    "num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_hidden_layers": 12, "vocab_size": 151936,
}  # fmt: skip
SHORT, LONG, NEW_TOKENS = 16, 2048, 128
# Each variant's cases, as (batch, tokens in the prompt).
VARIANTS = {
    "bfloat16": [(1, SHORT), (16, SHORT)],
    "NF4": [(1, SHORT), (8, SHORT), (16, SHORT), (1, LONG)],
    "NF4, LoRA": [(1, SHORT), (16, SHORT)],
    "NF4, 4-bit head": [(1, SHORT), (16, SHORT)],
    "NF4, not optimized": [(1, SHORT)],
    "int8": [(1, SHORT)],
    "int8, not optimized": [(1, SHORT)],
    "NF4 experts": [(1, SHORT)],
    "NF4 experts, not optimized": [(1, SHORT)],
    "unsloth": [(1, SHORT), (8, SHORT)],
}


def random_model(shape, device, **quantization):
    """Made and quantized one block at a time."""
    from transformers import AutoConfig, AutoModelForCausalLM

    import bnb_core

    torch.manual_seed(0)
    config = AutoConfig.for_model(**{"model_type": "llama", "pad_token_id": 0} | shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    body = model.model
    body.rotary_emb = type(body.rotary_emb)(model.config).to(device)
    for part in body.embed_tokens, body.norm, model.lm_head, *body.layers:
        for each in part.to_empty(device=device).requires_grad_(False).parameters():
            each.fill_(1) if each.ndim == 1 else each.normal_(std=0.02)
        if quantization and part in body.layers[:-1]:
            bnb_core.quantize(part, bits=quantization["bits"], progress=False)
    return (bnb_core.quantize(model, progress=False, **quantization) if quantization else model).eval()


def under_unsloth():
    from unsloth_job import OFFLINE

    os.environ.update(OFFLINE, UNSLOTH_DECODE_CUDA_GRAPHS="1", UNSLOTH_DECODE_CUDA_GRAPHS_STRICT="1")
    with tempfile.TemporaryDirectory() as folder:
        harness.in_own_process(folder, None, "--save")
        os.chdir(tempfile.mkdtemp())  # it writes its compiled modules there
        loader = importlib.import_module("unsloth").FastLanguageModel
        return loader.for_inference(loader.from_pretrained(folder, 512, torch.bfloat16, load_in_4bit=True)[0])


def model_for(variant, device="cuda"):
    shape = MIXTURE if "experts" in variant else SHAPE
    if variant == "unsloth":
        return under_unsloth()
    if variant == "bfloat16":
        model = random_model(shape, device)
        model.generation_config.cache_implementation = "static"  # transformers then compiles it
        importlib.import_module("torch._dynamo").config.automatic_dynamic_shapes = False  # anew for each batch
        return model
    import bnb_core

    model = random_model(shape, device, bits=8 if "int8" in variant else 4, quantize_head="head" in variant)
    if "LoRA" in variant:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).eval()
        for name, each in model.named_parameters():
            if "lora_B" in name:
                each.detach().normal_(std=0.002)
    return model if "not optimized" in variant else bnb_core.optimize(model)


def seconds(model, batch, length, tokens=NEW_TOKENS):
    prompt = torch.randint(3, model.config.vocab_size, (batch, length), device=model.device)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    start = time.perf_counter()
    result = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths).cpu()
    assert result.shape == (batch, length + tokens)
    return time.perf_counter() - start


def warm_up(model, cases):
    """How long each case's first call took, and the most GiB that it reserved beyond the weights and the cache."""
    firsts, config = [], model.config
    per_token = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch, length in cases:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        first, cache = seconds(model, batch, length), batch * (length + NEW_TOKENS) * per_token
        firsts.append([first, (torch.cuda.max_memory_reserved() - before - cache) / 2**30])
    return firsts


def measure(model, cases, repeats):
    """The median seconds of each case's whole call, and of one that stops after the prompt's token."""
    times = []
    for batch, length in cases:
        whole = statistics.median(seconds(model, batch, length) for _ in range(repeats))
        is_long = length > SHORT
        times.append([whole, min(seconds(model, batch, length, 1) for _ in range(repeats)) if is_long else 0])
    return times


def rows(variant, firsts, times):
    for (batch, length), (first, memory), (whole, prompt) in zip(VARIANTS[variant], firsts, times, strict=True):
        rate = batch * (NEW_TOKENS - 1) / (whole - prompt) if prompt else batch * NEW_TOKENS / whole
        yield variant, batch, length, f"{rate:.0f}", f"{first - whole:.0f}", f"{memory:.2f}"


HEADER = "Variant", "Batch", "Prompt", "Tokens per second", "First call, s more", "GiB more"


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS][:-1])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--save", action="store_true", help="only save the NF4 model, in the folder of --worker")
    options = parser.parse_args()
    if options.save:
        importlib.import_module("unsloth_job").save_tokenizer(options.worker)
        harness.finish_worker(random_model(SHAPE, "cuda", bits=4).save_pretrained(options.worker))
    if options.worker:
        model, cases = model_for(options.worker), VARIANTS[options.worker]
        harness.finish_worker([warm_up(model, cases), measure(model, cases, options.repeats)])
    table = [row for variant in options.variants for row in rows(variant, *harness.in_own_process(variant))]
    print(f"{harness.card()}. A long prompt's own time is not counted.\n")
    harness.print_table(HEADER, table)


if __name__ == "__main__":
    main()
