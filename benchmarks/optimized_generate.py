"""Times transformers' `generate` after `bnb_core.optimize`, beside bfloat16 with a static cache, and unsloth.

The model has Llama 3 8B's shape and random weights. For experts, it has 12 blocks of Qwen3-30B-A3B's. Each variant has
a process of its own. They load and warm up together, and are then timed in turns. Their weights take about 50 GB.
"""

import argparse
import copy
import importlib
import os
import statistics
import tempfile
import time
from contextlib import ExitStack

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
    "int8": [(1, SHORT)],
    "NF4 experts": [(1, SHORT)],
    "unsloth": [(1, SHORT), (8, SHORT)],
}
# These are also timed without `optimize`, which is slow, and so only once.
COMPARED = "NF4", "int8", "NF4 experts"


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


def save_for_unsloth(folder):
    importlib.import_module("unsloth_job").save_tokenizer(folder)
    random_model(SHAPE, "cuda", bits=4).save_pretrained(folder)


def under_unsloth():
    """It patches transformers, so another process saves its model."""
    from unsloth_job import OFFLINE

    os.environ.update(OFFLINE, UNSLOTH_DECODE_CUDA_GRAPHS="1", UNSLOTH_DECODE_CUDA_GRAPHS_STRICT="1")
    with tempfile.TemporaryDirectory() as folder:
        with harness.new_worker() as worker:
            worker.submit(save_for_unsloth, folder).result()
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
    model = random_model(shape, device, bits=8 if "int8" in variant else 4, quantize_head="head" in variant)
    if "LoRA" in variant:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).eval()
        for name, each in model.named_parameters():
            if "lora_B" in name:
                each.detach().normal_(std=0.002)
    return model


def seconds(model, batch, length, tokens=NEW_TOKENS):
    prompt = torch.randint(3, model.config.vocab_size, (batch, length), device=model.device)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    start = time.perf_counter()
    result = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths).cpu()
    assert result.shape == (batch, length + tokens)
    return time.perf_counter() - start


def load(variant, own):
    """All that is compiled goes to the new folder `own`, so that every first call finds empty caches."""
    global model, plain
    harness.work_in(own)
    model = model_for(variant)
    if variant in COMPARED:
        plain = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        seconds(plain, 1, SHORT)  # cuDNN plans its attention anew for each length of the cache
    if variant not in ("bfloat16", "unsloth"):
        importlib.import_module("bnb_core").optimize(model)


def warm_up(variant):
    """How long each case's first call took, and the most GiB that it reserved beyond the weights and the cache."""
    firsts, config = [], model.config
    per_token = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch, length in VARIANTS[variant]:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        first, cache = seconds(model, batch, length), batch * (length + NEW_TOKENS) * per_token
        firsts.append((first, (torch.cuda.max_memory_reserved() - before - cache) / 2**30))
    print(variant, "has warmed up:", firsts)
    return firsts


def turn(variant):
    """The seconds of each case's whole call, and of one that stops after a long prompt's token."""
    return [
        (seconds(model, batch, length), seconds(model, batch, length, 1) if length > SHORT else 0)
        for batch, length in VARIANTS[variant]
    ]


def plain_rate():
    return NEW_TOKENS / seconds(plain, 1, SHORT)


def rows(variant, firsts, turns):
    for (batch, length), (first, memory), *times in zip(VARIANTS[variant], firsts, *turns, strict=True):
        whole, prompt = map(statistics.median, zip(*times, strict=True))
        rate = batch * (NEW_TOKENS - 1) / (whole - prompt) if prompt else batch * NEW_TOKENS / whole
        yield variant, batch, length, f"{rate:.0f}", f"{first - whole:.0f}", f"{memory:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        place = stack.enter_context(tempfile.TemporaryDirectory())
        workers = {each: stack.enter_context(harness.new_worker()) for each in options.variants}
        loaded = [worker.submit(load, each, tempfile.mkdtemp(dir=place)) for each, worker in workers.items()]
        warmed = {each: worker.submit(warm_up, each) for each, worker in workers.items()}
        for future in *loaded, *warmed.values():
            future.result()
        turns = {each: [] for each in workers}
        for _ in range(options.turns):
            for each, worker in workers.items():
                turns[each].append(worker.submit(turn, each).result())
        print(f"{harness.card()}. Medians of {options.turns} turns. A long prompt's own time is not counted.\n")
        harness.print_table(
            ["Variant", "Batch", "Prompt", "Tokens per second", "First call, s more", "GiB more"],
            (row for each in workers for row in rows(each, warmed[each].result(), turns[each])),
        )
        harness.print_table(
            ["Not optimized", "Tokens per second"],
            ((each, f"{workers[each].submit(plain_rate).result():.0f}") for each in workers if each in COMPARED),
        )


if __name__ == "__main__":
    main()
