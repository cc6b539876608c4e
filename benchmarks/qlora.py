"""A QLoRA step with `bnb_core.optimize`, with plain peft, and with unsloth at its defaults: time and peak memory.

The model is random, with the blocks of Llama 3 8B, rank 16 on all seven projections, checkpointing and AdamW8bit.
Each variant has a process of its own, and `optimize` one for each job, since it compiles for the sizes it has seen.
They load and warm up together, and are then timed in turns. All of them together need about 60 GB.
"""

import importlib
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch

import harness
from unsloth_job import OFFLINE, PROJECTIONS, save_model

OPTIMIZED, UNSLOTH, UPSTREAM = "optimize", "unsloth", "peft on bitsandbytes"
INT8, PREPARED, UNQUANTIZED = "optimize, int8=True", "optimize, float32 activations", "unsloth, 16-bit LoRA"
OURS = OPTIMIZED, INT8, PREPARED
# Sequences and their length. With None, each step has another length between `LENGTHS`.
JOBS = {"512": (1, 512), "2048": (1, 2048), "4 × 2048": (4, 2048), "varying": (2, None)}
VARIANTS = {
    OPTIMIZED: [*JOBS], UNSLOTH: [*JOBS], UPSTREAM: [*JOBS], INT8: ["2048", "4 × 2048"],
    UNQUANTIZED: ["2048", "4 × 2048"], PREPARED: ["2048"],
}  # fmt: skip
LENGTHS, WARM_UP_STEPS, STEPS_IN_A_TURN = (128, 1024), 4, 3
PLOTTED = {UPSTREAM: UPSTREAM, UNSLOTH: UNSLOTH, OPTIMIZED: "peft with bnb_core.optimize"}
PLOTTED_JOBS = {job: rows * length for job, (rows, length) in JOBS.items() if length}


class Trainer:
    """What one worker holds."""

    def __init__(self, variant, folder):
        self.variant = variant
        self.model = (self._unsloth if variant.startswith(UNSLOTH) else self._peft)(variant, folder)
        import bitsandbytes as bnb

        assert ("+bnbcore" in bnb.__version__) != (variant == UPSTREAM), f"This is bitsandbytes {bnb.__version__}"
        self.optimizer = bnb.optim.AdamW8bit([p for p in self.model.train().parameters() if p.requires_grad], 1e-5)
        self.lengths = random.Random(0)
        self.tokens = torch.randint(3, 4096, (4, 2048), generator=torch.Generator().manual_seed(0)).cuda()

    def _unsloth(self, variant, folder):
        from unsloth import FastLanguageModel

        model, _ = FastLanguageModel.from_pretrained(folder, 2048, torch.bfloat16, load_in_4bit=variant == UNSLOTH)
        return FastLanguageModel.get_peft_model(model, 16, PROJECTIONS)

    def _peft(self, variant, folder):
        from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )  # fmt: skip
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, dtype="bfloat16", device_map=0)
        if variant == PREPARED:
            model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules=PROJECTIONS))
        if variant in OURS:
            import bnb_core

            bnb_core.optimize(model, int8=variant == INT8)
        return model

    def step(self, job):
        rows, length = JOBS[job]
        tokens = self.tokens[:rows, : length or self.lengths.randint(*LENGTHS)].clone()
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def start(variant, place, upstream, own):
    global trainer
    os.makedirs(own, exist_ok=True)
    harness.work_in(own)
    os.environ.update(OFFLINE)
    if variant == UPSTREAM:
        sys.path.insert(0, upstream)
    importlib.import_module("unsloth" if variant.startswith(UNSLOTH) else "peft")
    while not Path(place, "model").exists():
        time.sleep(0.1)
    trainer = Trainer(variant, f"{place}/model")


def warm_up(job):
    """Reserved memory includes what CUDA graphs have set aside."""
    began = time.perf_counter()
    loss = trainer.step(job).item()
    facts = {"first": time.perf_counter() - began, "loss": loss}
    trainer.step(job)  # another length compiles again
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP_STEPS):
        trainer.step(job)
    facts |= {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    torch.cuda.empty_cache()
    print(trainer.variant, job, facts)
    if trainer.variant in OURS:
        import bnb_core

        explanation = bnb_core.explain(trainer.model)
        assert not any(explanation.obstacles.values()), explanation
    return facts


def milliseconds(job):
    """The mean of a few steps, after one that is not counted."""
    trainer.step(job)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS_IN_A_TURN):
        trainer.step(job)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3 / STEPS_IN_A_TURN


def profile(job):
    from torch.profiler import ProfilerActivity

    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        trainer.step(job)
        torch.cuda.synchronize()
    events = profiler.key_averages()
    return "\n".join(
        events.table(order, 45, max_name_column_width=90) for order in ("self_device_time_total", "self_cpu_time_total")
    )


def take_turns(workers, job, seconds):
    times, end = {each: [] for each in workers}, time.monotonic() + seconds
    while time.monotonic() < end:
        for each, worker in workers.items():
            times[each].append(worker.submit(milliseconds, job).result())
    return times


def report(facts):
    def ratio(each, job):
        theirs = facts.get(UNSLOTH, {}).get(job)
        return f" ({theirs['time'] / each[job]['time']:.2f}×)" if theirs else ""

    columns = {
        "Step, ms (speed over unsloth)": lambda each, job: f"{each[job]['time']:.1f}{ratio(each, job)}",
        "Peak allocated, MiB": lambda each, job: f"{each[job]['allocated'] / 2**20:.0f}",
        "Peak reserved, MiB": lambda each, job: f"{each[job]['reserved'] / 2**20:.0f}",
        "First step, s": lambda each, job: f"{each[job]['first']:.1f}",
        "First loss": lambda each, job: f"{each[job]['loss']:.4f}",
    }
    for title, cell in columns.items():
        rows = ([name, *(cell(each, job) if job in each else "" for job in JOBS)] for name, each in facts.items())
        harness.print_table([title, *JOBS], rows)


def plot(facts, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for index, (variant, color) in enumerate(zip(PLOTTED, ("#b0b0b0", "#707070", "#1f77b4"), strict=True)):
        speeds = [tokens / facts[variant][job]["time"] for job, tokens in PLOTTED_JOBS.items()]
        places = [at + (index - 1) * 0.27 for at in range(len(PLOTTED_JOBS))]
        axes.bar_label(axes.bar(places, speeds, 0.25, label=PLOTTED[variant], color=color), fmt="%.0f")
    axes.set_xticks(range(len(PLOTTED_JOBS)), PLOTTED_JOBS)
    axes.set(xlabel="Tokens in a step", ylabel="Thousand tokens a second")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--seconds", type=float, default=40, help="how long to go on taking turns")
    parser.add_argument("--wait-for", metavar="FILE", type=Path, help="after compiling, time once this file exists")
    parser.add_argument("--caches", metavar="DIR", help="keep compiled code there, which shortens later first steps")
    parser.add_argument("--profile", action="store_true", help="print a profile of each step too")
    parser.add_argument("--plot", metavar="FILE", help="draw the speeds there")
    options = parser.parse_args()
    variants = [each for each in options.variants if each != UPSTREAM or options.upstream]
    if options.plot and not ({*variants} >= {*PLOTTED} and {*options.jobs} >= {*PLOTTED_JOBS}):
        parser.error(f"--plot needs --upstream, the variants {[*PLOTTED]} and the jobs {[*PLOTTED_JOBS]}")
    upstream = options.upstream and os.path.abspath(options.upstream)
    with ExitStack() as stack:
        place = stack.enter_context(tempfile.TemporaryDirectory())
        workers, started = {}, []
        for each in variants:
            for index, job in enumerate(job for job in VARIANTS[each] if job in options.jobs):
                if each in OURS or not index:
                    own = os.path.abspath(Path(options.caches or place, re.sub(r"\W+", "-", f"{each} {job}")))
                    worker = stack.enter_context(harness.new_worker())
                    started.append(worker.submit(start, each, place, upstream, own))
                workers[each, job] = worker
        try:
            save_model(f"{place}/saving", options.layers, options.vocabulary)
            os.rename(f"{place}/saving", f"{place}/model")
        finally:
            os.makedirs(f"{place}/model", exist_ok=True)  # or else the workers would wait for ever
        warmed = {(each, job): worker.submit(warm_up, job) for (each, job), worker in workers.items()}
        for future in started:
            future.result()
        facts = {each: {} for each in variants}
        for (each, job), future in warmed.items():
            facts[each][job] = future.result()
        print("All have warmed up.", file=sys.stderr)
        while options.wait_for and not options.wait_for.exists():
            time.sleep(0.1)
        for job in options.jobs:
            present = {each: workers[each, job] for each in variants if (each, job) in workers}
            for each, taken in take_turns(present, job, options.seconds / len(options.jobs)).items():
                facts[each][job] |= {"time": statistics.median(taken), "times": taken}
                if options.profile:
                    print(each, job, present[each].submit(profile, job).result(), sep="\n", flush=True)
                if each in OURS:
                    present[each].shutdown(wait=False)
            print(json.dumps(facts), file=sys.stderr)
        print(f"{harness.card()}, {options.layers} blocks, {options.vocabulary} words. Times are medians.\n")
        report(facts)
    if options.plot:
        plot(facts, options.plot)


if __name__ == "__main__":
    main()
