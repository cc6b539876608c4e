"""A checkpoint loads whole or raises, here and in readers that lack bnb-core."""

import json
import pickle
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import bnb_core
import bnb_core.hf
from hf.tiny import build, logits, needs_loader, tokens
from integration import upstream

pytestmark = needs_loader
LINEAR, EXPERTS = "model.layers.1.self_attn.o_proj", "model.layers.1.mlp.experts.down_proj"
MODELS = {
    "nf4": lambda: quantize(build("llama")),
    "int8": lambda: quantize(build("qwen2"), bits=8),
    "experts": lambda: quantize(build("qwen3_moe")),
    "only-experts": lambda: quantize(build("mixtral"), skip="self_attn"),
    "biased-experts": lambda: quantize(build("gpt_oss")),
    "mixed": lambda: quantize(quantize(build("llama"), skip="o_proj"), bits=8),
    "two-thresholds": lambda: quantize(quantize(build("llama"), bits=8, skip="o_proj"), bits=8, threshold=0),
}
PLAIN = "nf4", "int8"


def quantize(model, **options):
    return bnb_core.quantize(model, progress=False, **options)


def load(folder, **options):
    return bnb_core.hf.from_pretrained(AutoModelForCausalLM, folder, device_map="cpu", **options)


def without(start):
    return lambda tensors: {key: each for key, each in tensors.items() if not key.startswith(start)}


def changed(key, change):
    return lambda tensors: tensors | {key: change(tensors[key]).contiguous()}


def copied(start, to):
    return lambda tensors: (
        tensors | {key.replace(start, to): each.clone() for key, each in tensors.items() if key.startswith(start)}
    )


@pytest.mark.parametrize(
    ("kind", "damage", "named"),
    [
        pytest.param("nf4", without(LINEAR), LINEAR, id="no-layer"),
        pytest.param("nf4", without(f"{LINEAR}.weight."), f"{LINEAR}.weight.absmax", id="no-state"),
        pytest.param("nf4", without(f"{LINEAR}.weight.nested"), LINEAR, id="no-nested-scales"),
        pytest.param("nf4", copied(LINEAR, "model.layers.2.self_attn.o_proj"), "layers.2.self_attn", id="extra-layer"),
        pytest.param("nf4", changed(f"{LINEAR}.weight", lambda each: each[:-1]), LINEAR, id="few-codes"),
        pytest.param("nf4", changed(f"{LINEAR}.weight", torch.Tensor.float), LINEAR, id="cast-codes"),
        pytest.param("nf4", changed(f"{LINEAR}.weight.absmax", lambda each: each[:-1]), LINEAR, id="few-scales"),
        pytest.param("nf4", changed(f"{LINEAR}.weight.quant_map", lambda each: 2 * each), LINEAR, id="other-codebook"),
        pytest.param("nf4", copied("model.layers.1.self_attn.k_proj", LINEAR), LINEAR, id="other-shape"),
        pytest.param("int8", without(f"{LINEAR}.SCB"), f"{LINEAR}.SCB", id="int8-no-scales"),
        pytest.param("int8", changed(f"{LINEAR}.SCB", lambda each: each[:-1]), LINEAR, id="int8-few-scales"),
        pytest.param("int8", changed(f"{LINEAR}.weight", lambda each: each[:, :-1]), LINEAR, id="int8-other-shape"),
        pytest.param("int8", changed(f"{LINEAR}.weight", torch.Tensor.half), LINEAR, id="int8-cast-codes"),
        pytest.param("experts", without(EXPERTS), EXPERTS, id="no-stack"),
        pytest.param("experts", without(f"{EXPERTS}.absmax"), f"{EXPERTS}.absmax", id="stack-without-scales"),
        pytest.param("experts", copied(EXPERTS.replace("down", "gate_up"), EXPERTS), EXPERTS, id="other-stack"),
        pytest.param("biased-experts", without(f"{EXPERTS}_bias"), f"{EXPERTS}_bias", id="no-experts-bias"),
        pytest.param("int8", without("model.layers.1.self_attn.q_proj.bias"), "q_proj.bias", id="no-bias"),
        pytest.param("mixed", copied(f"{LINEAR}.SCB", f"{LINEAR[:-6]}q_proj.SCB"), "q_proj.SCB", id="both-widths"),
    ],
)
def test_a_damaged_checkpoint_raises_and_names_the_tensor(tmp_path, kind, damage, named):
    MODELS[kind]().save_pretrained(tmp_path)
    save_file(damage(load_file(tmp_path / "model.safetensors")), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=re.escape(named)):
        load(tmp_path)


def test_codes_that_the_config_does_not_mention_are_not_taken_for_weights(tmp_path):
    model = build("qwen2")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, output_loading_info=True)[0]), logits(model))
    quantize(model.model.layers, bits=8)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"down_proj\.SCB, but its config\.json does not say"):
        load(tmp_path)


def test_a_later_version_is_refused(tmp_path):
    MODELS["experts"]().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"version 2 .*upgrade bnb-core"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


_READER = """
import sys, torch
from pathlib import Path
from transformers import AutoModelForCausalLM
from hf.tiny import logits

results = {}
for folder in Path(sys.argv[1]).iterdir():
    try:
        results[folder.name] = logits(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"))
    except RuntimeError as error:
        results[folder.name] = str(error)
assert "bnb_core" not in sys.modules
torch.save(results, Path(sys.argv[1], "results.pt"))
"""


def test_bitsandbytes_opens_what_is_plain_and_fails_on_the_rest(tmp_path, pytestconfig):
    models = {kind: make() for kind, make in MODELS.items()}
    for kind, model in models.items():
        model.save_pretrained(tmp_path / kind)
    upstream.run("-c", _READER, tmp_path, path=(upstream.installed(pytestconfig.cache), upstream.TESTS))
    results = torch.load(tmp_path / "results.pt", weights_only=True)
    for kind in PLAIN:
        expected = logits(models.pop(kind))
        assert (results.pop(kind) - expected).norm() < 0.03 * expected.norm()
    assert {kind: "mismatched" in str(result) for kind, result in results.items()} == dict.fromkeys(models, True)


@pytest.mark.parametrize("kind", ["nf4", "int8", "biased-experts", "mixed"])
def test_the_trainers_checkpoints_load_and_resume(tmp_path, kind):
    def train(**options):
        arguments = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "report_to": []}
        data = [{"input_ids": row, "labels": row} for row in tokens()]
        trainer = Trainer(MODELS[kind](), TrainingArguments(tmp_path, **arguments), train_dataset=data)
        trainer.train(**options)
        return logits(trainer.model.eval())

    expected = train()
    assert torch.equal(logits(load(tmp_path / "checkpoint-4")), expected)
    torch.testing.assert_close(
        train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), expected, atol=1e-2, rtol=0
    )


@pytest.mark.parametrize("kind", ["nf4", "experts"])
def test_a_base_model_that_was_saved_with_its_adapters_inside_is_refused(tmp_path, kind):
    model = get_peft_model(MODELS[kind](), LoraConfig(target_modules=["q_proj"]))
    model.get_base_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"q_proj\.base_layer"):
        load(tmp_path)
    model.unload().save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(MODELS[kind]()))


@pytest.mark.parametrize("kind", ["biased-experts", "mixed"])
def test_load_state_dict_takes_the_saved_files_too(tmp_path, kind):
    model = MODELS[kind]()
    model.save_pretrained(tmp_path)
    twin = pickle.loads(pickle.dumps(model))
    for parameter in twin.parameters():
        parameter.data.zero_()
    report = twin.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert {*report.missing_keys, *report.unexpected_keys} <= {"lm_head.weight"}  # which is tied
    assert torch.equal(logits(twin), logits(model))
    assert b"bnb_core" not in pickle.dumps(bnb_core.dequantize(twin))
