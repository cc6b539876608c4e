"""trl's SFT, DPO and GRPO trainers, on a 4-bit model with LoRA and `AdamW8bit`."""

import importlib
import shutil
from types import SimpleNamespace

import pytest
import torch

from clients import models


def _token_statistics(hidden, weight, bias, targets, *options):
    """Stands in for the Triton kernel by which trl reads the head's logits, which a CPU cannot run."""
    logits = torch.nn.functional.linear(hidden, weight, bias)
    logs, plain = logits.log_softmax(-1), logits.detach()
    entropy, squares = -(logs.exp() * logs).sum(-1), (2 * logs.detach()).logsumexp(-1)
    return logs.gather(-1, targets[:, None])[:, 0], entropy, squares, plain.mean(-1), plain.argmax(-1) == targets


def both_trainers(folder, device):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
    from trl.trainer import utils

    import bitsandbytes

    if device == "cpu":
        utils._ChunkedLogProbFunction = SimpleNamespace(apply=_token_statistics)
    pairs = [{"prompt": text[:16], "chosen": text[16:], "rejected": text[:15:-1]} for text in models.TEXTS]
    kinds = {
        "sft": (SFTTrainer, SFTConfig, Dataset.from_dict({"text": models.TEXTS}), 1e-3),
        "dpo": (DPOTrainer, DPOConfig, Dataset.from_list(pairs), 5e-4),
    }

    def train(name, optimized=False, resume=False):
        trainer, config, data, rate = kinds[name]
        model = models.with_lora(models.load_nf4(folder, device), r=16, task_type="CAUSAL_LM")
        if optimized:
            import bnb_core

            bnb_core.optimize(model, compiler="aot_eager")
        options = config(**models.trainer_options(device, learning_rate=rate))
        made = trainer(model, args=options, train_dataset=data, processing_class=AutoTokenizer.from_pretrained(folder))
        losses = models.losses_of(made, resume)
        return losses, str(bnb_core.explain(model)) if optimized else models.bits_per_weight(model)

    results = {name: train(name) for name in kinds}
    if device == "cpu" and "+bnbcore" in bitsandbytes.__version__:
        # Only SFT resumes: transformers loads no default adapter from a checkpoint that has DPO's `ref` beside it.
        shutil.rmtree("run")
        results["optimized sft"], results["optimized resumed"] = train("sft", True), train("sft", True, resume=True)
        results["resumed"], results["optimized dpo"] = train("sft", resume=True), train("dpo", True)
        with importlib.import_module("models.optimize.rerun").on_the_cpu_too():
            results["grpo"] = grpo(folder, device)
    return results


def grpo(folder, device):
    """Each step's samples, with and without `optimize`. The rate is so high that stale adapters would show in them."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    import bnb_core

    data = Dataset.from_dict({"prompt": [text[: 8 + at] for at, text in enumerate(models.TEXTS)]})
    sizes = {"max_steps": 3, "num_generations": 2, "max_completion_length": 6, "learning_rate": 0.02}
    results = {"plain": [], "optimized": []}
    for name, samples in results.items():

        def reward(completion_ids, samples=samples, **others):
            samples.append(completion_ids)
            return [float(sum(each) % 7) for each in completion_ids]

        model = models.with_lora(models.load_nf4(folder, device), task_type="CAUSAL_LM")
        if name == "optimized":
            bnb_core.optimize(model, compiler="aot_eager" if device == "cpu" else "inductor")
        options = GRPOConfig(**models.trainer_options(device, **sizes, output_dir="grpo"))
        GRPOTrainer(model, reward, options, data, processing_class=AutoTokenizer.from_pretrained(folder)).train()
    return results | {"explanation": str(bnb_core.explain(model))}


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_trains_packed_weights(both, llama, device, name):
    (losses, bits), (upstreams, _) = (side[name] for side in both(both_trainers, llama, device))
    models.assert_packed(bits)
    # DPO's loss comes from sums of log-probabilities over a whole answer, which magnify bfloat16's rounding.
    models.assert_learns_as_upstream(losses, upstreams, 0.02 if (name, device) == ("dpo", "cuda") else 0.005)


@pytest.mark.torch_since("2.8")
@pytest.mark.parametrize("name", ["sft", "resumed", "dpo"])
def test_an_optimized_model_trains_as_before(both, llama, name):
    ours, _ = both(both_trainers, llama, "cpu")
    losses, explanation = ours[f"optimized {name}"]
    assert losses == sorted(losses, reverse=True)
    assert losses == pytest.approx(ours[name][0], abs=0.002)
    assert "compiled, in" in explanation


@pytest.mark.torch_since("2.8")
def test_grpo_samples_the_same_on_the_fast_path(both, llama):
    results = both(both_trainers, llama, "cpu")[0]["grpo"]
    assert len(results["plain"]) == 3
    assert results["optimized"] == results["plain"]
    assert "recorded step(s) for 5 token(s)" in results["explanation"]
