"""LoRA on 4-bit experts is peft's LoRA on `target_parameters` of the dequantized model."""

import copy

import peft
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import bnb_core
import bnb_core.hf
from bnb_core.backends import backend_for
from bnb_core.backends.reference import composed
from bnb_core.functional import dequantize_4bit, quantize_4bit
from hf.tiny import MIXTURES, build, logits, needs_loader, tokens

pytestmark = needs_loader
CONFIG = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"])


def quantized(kind="mixtral", device="cpu", dtype=torch.float32):
    return bnb_core.quantize(build(kind, dtype), device=device, progress=False)


def trained(model, config=CONFIG, **options):
    model = bnb_core.hf.get_peft_model(model, config, experts=True, **options)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def gradients(model):
    model(tokens(model.device), labels=tokens(model.device)).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("kind", MIXTURES)
def test_saved_adapters_load_onto_the_dense_model_with_peft_alone(device, tmp_path, kind):
    model = trained(quantized(kind, device))
    model.save_pretrained(tmp_path)
    dense = PeftModel.from_pretrained(bnb_core.dequantize(quantized(kind, device)), tmp_path, is_trainable=True)
    assert load_file(tmp_path / "adapter_model.safetensors").keys() == peft.get_peft_model_state_dict(dense).keys()
    torch.testing.assert_close(logits(model), logits(dense), atol=1e-3, rtol=0)
    found = gradients(model)
    assert sum("experts" in name for name in found) == 8
    torch.testing.assert_close(found, gradients(dense), atol=1e-4, rtol=1e-3)

    dense.save_pretrained(tmp_path / "back")
    assert torch.equal(logits(bnb_core.hf.load_peft_model(quantized(kind, device), tmp_path / "back")), logits(model))


@pytest.mark.parametrize("rank", [4, 16])
def test_bfloat16_blocks_match_float32(device, rank):
    """Some experts get no rows."""
    block = trained(quantized("qwen3_moe", device), LoraConfig(r=rank, target_modules=["q_proj"]))
    block = block.get_base_model().model.layers[0].mlp.experts
    x, weights = torch.randn(37, 128, device=device), torch.rand(37, 2, device=device)
    routes = torch.tensor([1, 2, 3, 6], device=device)[torch.randint(4, (37, 2))]
    results = []
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        inputs = [x.to(dtype).requires_grad_(), *(each for each in block.parameters() if each.requires_grad)]
        y = block(inputs[0], routes, weights).float()
        results.append([y, *torch.autograd.grad(y.square().sum(), inputs)])
    for *rounded, exact in zip(*results, strict=True):
        assert all((each - exact).norm() < 0.03 * exact.norm() for each in rounded)


@pytest.mark.parametrize("bounds", [[0, 0, 3, 3, 9, 9, 9, 10, 17, 20], [0, *[20] * 9]], ids=["scattered", "one-expert"])
def test_the_backward_decodes_a_few_experts_at_a_time(device, bounds, monkeypatch):
    x = torch.randn(20, 24, device=device, dtype=torch.bfloat16)
    packed, state = quantize_4bit(torch.randn(9, 24, 64, device=device).bfloat16(), compress_statistics=True)
    expected = torch.cat(
        [a @ b for a, b in zip(x.tensor_split(bounds[1:-1]), dequantize_4bit(packed, state), strict=True)]
    )
    backend, sizes = backend_for(x), []
    decode = backend.dequantize_4bit
    monkeypatch.setattr(backend, "dequantize_4bit", lambda weight, out: (sizes.append(len(out)), decode(weight, out)))
    found = composed.transposed_by_chunk(backend, x, state.weight(packed), bounds, x.new_empty(20, 64))
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.02)
    assert max(sizes) <= 2


@pytest.mark.parametrize("kind", MIXTURES)
def test_merging_keeps_the_experts_adapters(device, kind):
    model = trained(quantized(kind, device))
    expected = logits(model)
    torch.testing.assert_close(logits(bnb_core.hf.merge(model, dtype=torch.float32)), expected, atol=1e-3, rtol=0)


def test_pefts_own_merge_rounds_them_in_with_a_warning():
    model = trained(quantized(), LoraConfig(target_modules=[], lora_alpha=64))
    block = model.get_base_model().model.layers[0].mlp
    x = torch.randn(1, 9, 128)
    adapted = block(x)
    with model.disable_adapter():
        base = block(x)
    with pytest.warns(UserWarning, match=r"use bnb_core\.hf\.merge"):
        model.merge_and_unload()
    assert type(block.experts) is bnb_core.nn.Experts4bit
    assert (block(x) - adapted).norm() < 0.3 * (base - adapted).norm()


def test_adapters_switch_and_turn_off(tmp_path):
    base = logits(quantized())
    model = trained(quantized())
    first = logits(model)
    model.save_pretrained(tmp_path)
    bnb_core.hf.get_peft_model(model, CONFIG, adapter_name="new").set_adapter("new")
    assert torch.equal(logits(model), base)
    bnb_core.hf.load_peft_model(model, tmp_path, adapter_name="again").set_adapter("again")
    assert torch.equal(logits(model), first)
    assert torch.equal(logits(copy.deepcopy(model)), first)
    with model.disable_adapter():
        assert torch.equal(logits(model), base)
    assert model.unload().state_dict().keys() == quantized().state_dict().keys()


@pytest.mark.filterwarnings("ignore:.*target_parameters")
def test_peft_alone_does_not_drop_the_adapters_of_4_bit_experts(tmp_path):
    trained(quantized()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"mlp\.experts; load it with bnb_core\.hf\.load_peft_model"):
        PeftModel.from_pretrained(quantized(), tmp_path)


def test_experts_can_be_left_out_and_the_config_is_not_changed():
    model = bnb_core.hf.get_peft_model(quantized(), CONFIG, experts=False)
    assert not any("experts" in name for name, parameter in model.named_parameters() if parameter.requires_grad)
    trained(quantized())
    assert not CONFIG.target_parameters


def test_all_linear_adapts_attention_and_experts(tmp_path):
    model = trained(quantized("qwen3_moe"), LoraConfig(target_modules="all-linear"))
    model.save_pretrained(tmp_path)
    dense = PeftModel.from_pretrained(bnb_core.dequantize(quantized("qwen3_moe")), tmp_path)
    torch.testing.assert_close(logits(model), logits(dense), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(lora_dropout=0.1), "no lora_dropout"),
        (LoraConfig(init_lora_weights="pissa"), "needs the weights"),
        (IA3Config(), "only LoRA"),
    ],
)
def test_what_experts_cannot_take_changes_nothing(config, message):
    model = quantized()
    with pytest.raises(ValueError, match=message):
        bnb_core.hf.get_peft_model(model, config)
    assert model.state_dict().keys() == quantized().state_dict().keys()


def test_the_trainer_trains_and_resumes_under_autocast(device, tmp_path):
    def train(**options):
        model = prepare_model_for_kbit_training(quantized("gpt_oss", device, torch.bfloat16))
        model = bnb_core.hf.get_peft_model(model, LoraConfig(target_modules=[]))
        arguments = {"max_steps": 6, "save_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "report_to": []}
        arguments = TrainingArguments(tmp_path, bf16=True, use_cpu=device == "cpu", **arguments)
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens()])
        trainer.train(**options)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    losses = train()
    assert losses[-1] < 0.8 * losses[0]
    assert train(resume_from_checkpoint=str(tmp_path / "checkpoint-3")) == pytest.approx(losses, rel=0.02)
