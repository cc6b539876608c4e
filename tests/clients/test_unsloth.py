"""unsloth: load, train, resume, generate and both merged saves, by each of its paths, and its Q-GaLore."""

import importlib
import os

import pytest
import torch

from clients import models, sides

_GPU = pytest.mark.gpu
# Its CPU backend is plain transformers. On a GPU it decodes by its own Triton kernels, or else by `functional.lib`.
PATHS = [
    pytest.param(("cpu", "adamw_torch", {"UNSLOTH_FORCE_CPU": "1"}), id="cpu"),
    pytest.param(("cuda", "adamw_8bit", {}), id="triton", marks=_GPU),
    pytest.param(("cuda", "paged_adamw_8bit", {"UNSLOTH_BNB_TRITON": "0"}), id="lib-paged", marks=_GPU),
    pytest.param(("cuda", "adamw_8bit", {"UNSLOTH_BNB_GEMM_4BIT": "1"}), id="matmul_4bit", marks=_GPU),
]


def load(folder, device):
    from unsloth import FastLanguageModel

    return FastLanguageModel.from_pretrained(folder, 128, models.dtype_for(device), load_in_4bit=True)


def trainer_for(folder, device, optimizer):
    model, tokenizer = load(folder, device)
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer
    from unsloth import FastLanguageModel

    model = FastLanguageModel.get_peft_model(model, r=16, target_modules=list(models.PROJECTIONS))
    options = SFTConfig(**models.trainer_options(device, optim=optimizer, dataset_num_proc=1))
    data = Dataset.from_dict({"text": models.TEXTS})
    return SFTTrainer(model=model, args=options, train_dataset=data, processing_class=tokenizer)


def next_logits(model, prompts):
    """The logits of two new tokens. The second comes from the one-token path, after a forced first token."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    forced = {"max_new_tokens": 2, "sequence_bias": [[[50], 1e4]]}
    output = model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options, **forced)
    return torch.stack(output.logits).float()


def logits_of(model, device):
    return torch.cat([next_logits(model, models.batch(device)[:rows, :16]) for rows in (1, 4)], dim=1)


def generated(model, device):
    importlib.import_module("unsloth").FastLanguageModel.for_inference(model)
    return logits_of(model, device)


def merged(trainer, method):
    trainer.model.save_pretrained_merged(method, trainer.processing_class, save_method=method)
    return {"folder": os.path.abspath(method)}


def fine_tune(folder, device, optimizer):
    result = {"losses": models.losses_of(trainer_for(folder, device, optimizer))}
    trainer = trainer_for(folder, device, optimizer)
    result["resumed"] = sides.attempt(models.losses_of, trainer, True)
    result["bits"] = models.bits_per_weight(trainer.model)
    result["generated"] = sides.attempt(generated, trainer.model, device)
    for method in ("merged_16bit", "merged_4bit_forced") if device == "cuda" else ():
        result[method] = sides.attempt(merged, trainer, method)
    return result


@pytest.fixture(params=PATHS)
def tuned(request, both, llama):
    device, optimizer, variables = request.param
    if device == "cuda":
        request.getfixturevalue("gpu")
    return both(fine_tune, llama, device, optimizer, **variables)


def test_trains_packed_weights(tuned):
    ours, theirs = tuned
    models.assert_packed(ours["bits"])
    models.assert_learns_as_upstream(ours["losses"], theirs["losses"])


def test_resumes(tuned):
    """Under either library, later steps drift from the unbroken run's when trl keeps the adapters in bfloat16."""
    ours, theirs = (sides.succeeded(side["resumed"]) for side in tuned)
    assert ours[:4] == pytest.approx(tuned[0]["losses"][:4], abs=0.002)
    models.assert_learns_as_upstream(ours, theirs)


def test_generates(tuned):
    assert models.error(*(sides.succeeded(side["generated"]) for side in tuned)) < 0.03


@pytest.mark.parametrize(("method", "bits"), [("merged_16bit", {16, 32}), ("merged_4bit_forced", {4})])
def test_merged_saves(tuned, llama, method, bits):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if method not in tuned[1]:
        pytest.skip("unsloth merges into a 4-bit model only on a GPU")
    losses, tokens = [], AutoTokenizer.from_pretrained(llama)(models.TEXTS, return_tensors="pt", padding=True).input_ids
    for side in tuned:
        model = AutoModelForCausalLM.from_pretrained(sides.succeeded(side[method])["folder"], device_map="cpu")
        assert set(models.bits_per_weight(model)) <= bits
        with torch.no_grad():
            losses.append(model(tokens, labels=tokens).loss.item())
    print(f"Loss of the merged model: {losses[0]}, and of upstream's: {losses[1]}")
    assert losses[0] == pytest.approx(losses[1], abs=0.02)
    if method == "merged_16bit":
        assert losses[0] < tuned[0]["losses"][0] - 0.1


def q_galore_run(model, device, weight_quant, saved=None):
    from unsloth.optimizers import q_galore_adamw as q_galore

    groups = q_galore.make_q_galore_param_groups(model, rank=32, weight_quant=weight_quant, stochastic_round=False)
    optimizer = q_galore.QGaLoreAdamW8bit(groups)
    if weight_quant:
        optimizer.init_weight_quantization(model, groups, stochastic=False)
        q_galore.install_weight_quant_hooks(model)
    if saved:
        weights, state = torch.load(saved, weights_only=False)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        return models.train(model, optimizer, device, 3)
    losses = models.train(model, optimizer, device, 3)
    torch.save((model.state_dict(), optimizer.state_dict()), "saved.pt")
    return losses + models.train(model, optimizer, device, 3)


def under_its_patches(folder, device):
    """What runs on any device once unsloth has patched transformers and bitsandbytes as it does for a GPU."""
    importlib.import_module("unsloth")
    from transformers import AutoModelForCausalLM

    from bitsandbytes.optim import AdamW8bit

    model = models.with_lora(models.load_nf4(folder, device))
    losses = models.train(model, AdamW8bit([p for p in model.parameters() if p.requires_grad], 1e-3), device)
    result = {"bits": models.bits_per_weight(model), "losses": losses}
    for weight_quant in False, True:
        dense = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device) for _ in "ab"]
        whole = q_galore_run(dense[0], device, weight_quant)
        result[weight_quant] = whole, q_galore_run(dense[1], device, weight_quant, "saved.pt")
    return result


@pytest.fixture
def patched(both, llama, device):
    return both(under_its_patches, llama, device, UNSLOTH_ALLOW_CPU="1" if device == "cpu" else "")


def test_importing_it_leaves_transformers_weights_packed(patched):
    ours, theirs = patched
    models.assert_packed(ours["bits"])
    models.assert_learns_as_upstream(ours["losses"], theirs["losses"])


@pytest.mark.parametrize("weight_quant", [False, True])
def test_q_galore_trains_and_resumes(patched, weight_quant):
    (whole, resumed), (upstreams, _) = (side[weight_quant] for side in patched)
    models.assert_learns_as_upstream(whole, upstreams)
    assert resumed == pytest.approx(whole[3:], abs=1e-4)
