"""A model from `quantize` is saved, loaded, adapted and dequantized like one that was loaded quantized."""

import copy
import json
import pickle

import pytest
import torch
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

import bnb_core
import bnb_core.hf
from bnb_core.nn.quantized_module import QuantizedModule
from hf.tiny import MIXTURES, build, logits, needs_loader, tokens


def quantize(model, **options):
    return bnb_core.quantize(model, progress=False, **options)


def entry(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def classes(model):
    return {name: type(module) for name, module in model.named_modules()}


def ours(folder, **options):
    return bnb_core.hf.from_pretrained(AutoModelForCausalLM, folder, **options)


PLAIN = [
    pytest.param("llama", {}, id="nested"),
    pytest.param("qwen2", {"bits": 8, "threshold": 4}, id="int8"),
    pytest.param("gpt2", {"quant_type": "fp4", "blocksize": 128, "compress_statistics": False}, id="transposed"),
    pytest.param("qwen2", {"skip": ["layers.1.mlp", "k_proj"], "quantize_head": True}, id="skipped"),
    pytest.param("mixtral", {"skip": "experts"}, id="dense-experts", marks=needs_loader),
]


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, pytest.param(ours, marks=needs_loader)])
@pytest.mark.parametrize(("kind", "options"), PLAIN)
def test_what_upstream_can_express_is_saved_plain(device, tmp_path, kind, options, load):
    model = quantize(build(kind), device=device, **options)
    model.save_pretrained(tmp_path)
    assert entry(tmp_path)["quant_method"] == "bitsandbytes"
    loaded = load(tmp_path, device_map=device, dtype="auto")
    assert classes(loaded) == classes(model)
    assert torch.equal(logits(loaded), logits(model))


def mixed(model):
    return quantize(quantize(model, skip="down_proj"), bits=8)


def shared(model):
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    return quantize(model)


@needs_loader
@pytest.mark.parametrize(
    ("kind", "convert"),
    [
        *((kind, quantize) for kind in ("mixtral", "qwen3_moe", "gpt_oss")),
        ("llama", mixed),
        ("llama", shared),
        pytest.param("qwen3_moe", lambda model: quantize(model, skip="layers.0", blocksize=32), id="one-layer"),
    ],
)
def test_any_other_model_is_marked_and_loads_again_and_again(device, tmp_path, kind, convert):
    model = loaded = convert(build(kind).to(device))
    for folder in tmp_path / "first", tmp_path / "second":
        loaded.save_pretrained(folder, max_shard_size="40KB")
        assert entry(tmp_path / "first").items() >= {"quant_method": "bnb_core", "version": 1}.items()
        loaded, report = AutoModelForCausalLM.from_pretrained(folder, device_map=device, output_loading_info=True)
        assert not any(report.values())
        assert classes(loaded) == classes(model)
        assert torch.equal(logits(loaded), logits(model))


@needs_loader
@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_a_checkpoint_loads_without_its_head(tmp_path, kind):
    model = quantize(build(kind))
    model.save_pretrained(tmp_path)
    body = bnb_core.hf.from_pretrained(AutoModel, tmp_path)
    assert torch.equal(body(tokens()).last_hidden_state, model.model(tokens()).last_hidden_state)


@needs_loader
def test_a_loaded_model_can_overwrite_its_own_files(tmp_path):
    quantize(build("mixtral")).save_pretrained(tmp_path)
    model = ours(tmp_path)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(ours(tmp_path)), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_has_the_attributes_of_a_model_loaded_quantized(tmp_path, bits):
    build("llama").save_pretrained(tmp_path)
    four = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "load_in_4bit": True}
    config = BitsAndBytesConfig(**four if bits == 4 else {"load_in_8bit": True})
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu", dtype="auto")
    model = quantize(build("llama"), bits=bits)
    for name in "is_quantized", "quantization_method", f"is_loaded_in_{bits}bit":
        assert getattr(model, name) == getattr(theirs, name)
    assert model.config.quantization_config.to_dict() == theirs.config.quantization_config.to_dict()
    assert model.num_parameters() == theirs.num_parameters()
    assert prepare_model_for_kbit_training(model).is_gradient_checkpointing


@pytest.mark.parametrize("bits", [4, 8])
def test_a_state_dict_loads_into_an_empty_model_with_rotary_buffers(bits):
    model = quantize(build("llama", tie_word_embeddings=False), bits=bits)
    with init_empty_weights():
        empty = build("llama", tie_word_embeddings=False)
    quantize(empty, bits=bits).load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(logits(empty.to("cpu")), logits(model))


def test_casts_copies_and_pickles_keep_working(tmp_path):
    model = quantize(build("llama"))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.to(torch.bfloat16) is twin
        assert (twin.dtype, model.dtype) == (torch.bfloat16, torch.float32)
        twin.save_pretrained(tmp_path)
        assert entry(tmp_path)["bnb_4bit_compute_dtype"] == "bfloat16"
        assert twin.half().float().is_quantized


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.filterwarnings("ignore:Merge lora")
def test_peft_merges(bits):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=32)
    model = quantize(build("llama"), bits=bits)
    before = logits(model)
    model = get_peft_model(model, config)
    adapted = logits(model)
    merged = logits(model.merge_and_unload(safe_merge=True))
    assert (merged - adapted).norm() < 0.5 * (before - adapted).norm()


@pytest.mark.parametrize("adapt", [True, False])
def test_the_trainer_trains_it(tmp_path, adapt):
    model = quantize(build("llama"))
    model = get_peft_model(model, LoraConfig(target_modules="all-linear")) if adapt else model
    data = [{"input_ids": row, "labels": row} for row in tokens()]
    options = {"max_steps": 4, "learning_rate": 1e-2, "logging_steps": 1, "use_cpu": True, "report_to": []}
    trainer = Trainer(model, TrainingArguments(tmp_path, **options), train_dataset=data)
    trainer.train()
    assert trainer.state.log_history[3]["loss"] < 0.9 * trainer.state.log_history[0]["loss"]


@pytest.mark.parametrize("how", [bnb_core.dequantize, lambda model: model.dequantize()], ids=["verb", "method"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", *MIXTURES])
def test_dequantize_gives_the_original_kind_of_model(device, tmp_path, kind, how):
    model = quantize(build(kind), device=device)
    expected = logits(model)
    assert how(model) is model
    assert classes(model) == classes(build(kind))
    assert list(model.state_dict()) == list(build(kind).state_dict())
    assert not any(isinstance(module, QuantizedModule) for module in model.modules())
    torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=1e-3)
    model.save_pretrained(tmp_path)
    assert "quantiz" not in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)), logits(model))
