"""Fine-tune and generate through unsloth, on bnb-core and on bitsandbytes: time, memory and losses.

The model is random, with the blocks of Llama 3 8B. unsloth patches other libraries, so each variant has a process of
its own. They load and warm up together, and are then timed in turns. UNSLOTH_BLOCK_COMPILE=0 shortens the warm-up.
"""

import importlib
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch

import harness
from optimized_generate import SHAPE

PATHS = {
    "default": {},
    "lib": {"UNSLOTH_BNB_TRITON": "0"},
    "matmul_4bit": {"UNSLOTH_BNB_GEMM_4BIT": "1"},
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_DISABLE_AUTO_UPDATES": "1"}
BATCH, LENGTH, VOCABULARY, STEPS, NEW_TOKENS = 2, 512, 4096, 10, 16
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def save_model(folder, layers, vocabulary=VOCABULARY):
    from transformers import AutoModelForCausalLM, LlamaConfig

    save_tokenizer(folder)
    config = LlamaConfig(**SHAPE | {"vocab_size": vocabulary, "num_hidden_layers": layers}, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


class Job:
    """What one worker holds."""

    def __init__(self, folder):
        from unsloth import FastLanguageModel

        import bitsandbytes as bnb

        model, _ = FastLanguageModel.from_pretrained(folder, LENGTH, torch.bfloat16, load_in_4bit=True)
        self.weights = sum(each.weight.nbytes for name, each in model.named_modules() if name.endswith("_proj"))
        self.model = FastLanguageModel.get_peft_model(model, 16, PROJECTIONS, use_gradient_checkpointing=True)
        self.optimizer = bnb.optim.AdamW8bit([p for p in self.model.parameters() if p.requires_grad], 2e-4)
        self.tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0)).cuda()

    def step(self):
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(input_ids=self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def generate(self, rows):
        prompts = self.tokens.view(-1, 16)[:rows]
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        self.model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)


def import_unsloth(place, variables, upstream):
    os.environ.update(OFFLINE, **variables)
    if upstream:
        sys.path.insert(0, upstream)
        os.environ.pop("BNB_CUDA_VERSION", None)
    # unsloth writes its compiled modules to the working folder, and its greetings to the standard output.
    os.chdir(tempfile.mkdtemp(dir=place))
    sys.stdout = sys.stderr
    importlib.import_module("unsloth")
    version = importlib.import_module("bitsandbytes").__version__
    assert ("+bnbcore" in version) != bool(upstream), f"This variant runs under bitsandbytes {version}"


def warm_up(folder, name):
    global job
    job = Job(folder)
    torch.cuda.reset_peak_memory_stats()
    losses = [job.step() for _ in range(STEPS)]
    for rows in (0, 1, 4) * 2:
        milliseconds(rows)
    facts = {"losses": losses, "weights": job.weights, "peak": torch.cuda.max_memory_allocated()}
    print(f"{name} has warmed up: {facts}")
    # The host sets these times, and one core can be a quarter slower than another.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    return facts


def milliseconds(rows):
    """For a token of each of `rows` sequences, or without rows for a training step."""
    job.model.for_inference() if rows else job.model.for_training()
    torch.cuda.synchronize()
    start = time.perf_counter()
    job.generate(rows) if rows else job.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / (NEW_TOKENS if rows else 1)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=["default", "lib"])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=60, help="how long to go on taking turns")
    parser.add_argument("--wait-for", metavar="FILE", type=Path, help="after warming up, time once this file exists")
    options = parser.parse_args()
    sides = {"bnb-core": None} | ({"bitsandbytes": os.path.abspath(options.upstream)} if options.upstream else {})
    variants = [(path, side) for path in options.paths for side in sides]
    with ExitStack() as stack:
        place = stack.enter_context(tempfile.TemporaryDirectory())
        workers = {each: stack.enter_context(harness.new_worker()) for each in variants}
        imports = [
            workers[path, side].submit(import_unsloth, place, PATHS[path], sides[side]) for path, side in variants
        ]
        save_model(folder := f"{place}/model", options.layers)
        for future in imports:
            future.result()
        started = {each: worker.submit(warm_up, folder, each) for each, worker in workers.items()}
        facts = {each: future.result() for each, future in started.items()}
        while options.wait_for and not options.wait_for.exists():
            time.sleep(0.1)
        times, end = {(each, rows): [] for rows in (0, 1, 4) for each in variants}, time.monotonic() + options.seconds
        while time.monotonic() < end:
            for rows in 0, 1, 4:
                for each in random.sample(variants, len(variants)):
                    (taken := times[each, rows]).append(workers[each].submit(milliseconds, rows).result())

        print(f"{harness.card()}, {options.layers} blocks. Medians of {len(taken)} turns, and the least in brackets.\n")
        header = "Path", "Library", "Step, ms", "Token, ms", "Token at batch 4, ms", "Weights, MiB", "Peak, MiB"
        table = []
        for each in variants:
            losses, last = facts[each]["losses"], facts[each[0], variants[-1][1]]["losses"]
            table.append([
                *each,
                *(f"{statistics.median(times[each, rows]):.2f} ({min(times[each, rows]):.2f})" for rows in (0, 1, 4)),
                *(f"{facts[each][name] / 2**20:.1f}" for name in ("weights", "peak")),
                f"{losses[0]:.4f} to {losses[-1]:.4f}",
                f"{max(abs(a - b) for a, b in zip(losses, last, strict=True)):.4f}",
            ])  # fmt: skip
        harness.print_table([*header, "Loss", "Largest gap"], table)


if __name__ == "__main__":
    main()
