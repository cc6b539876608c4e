"""The search while a model loads, and calibration in a merge."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import bnb_core
import bnb_core.hf
from bnb_core.hf.description import plan_of
from hf.tiny import build, logits, needs_loader

pytestmark = needs_loader


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_searching_while_loading(device, tmp_path, kind):
    (dense := build(kind)).save_pretrained(tmp_path)
    config = bnb_core.hf.QuantizationConfig(method="search")
    assert type(config).from_dict(config.to_dict()).method == "search"
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=device)
    expected = bnb_core.quantize(dense, method="search", device=device, progress=False)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "calibrated"}, "needs the whole model"), ({"method": "search", "bits": 8}, "only to bits=4")],
)
def test_methods_that_loading_cannot_use(options, message):
    with pytest.raises(ValueError, match=message):
        bnb_core.hf.QuantizationConfig(**options)


def adapted(kind, device="cpu", size=0.01, **options):
    # Every token goes to every expert. The few for which a router chose differently would outweigh all the others.
    model = build(kind, **{"num_experts_per_tok": 4} if kind == "mixtral" else {})
    model = bnb_core.quantize(model, device=device, progress=False, **options)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj", "o_proj", "c_attn", "c_fc"]))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data += size * torch.randn_like(parameter)
    return model.eval()


def data(device="cpu"):
    return torch.randint(6, (16, 32), device=device)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("gpt2", {"quant_type": "fp4", "blocksize": 32}), ("mixtral", {"method": "search"})],
)
@torch.no_grad()
def test_a_merge_into_4_bits_keeps_the_adapter(device, tmp_path, kind, options):
    model, ids = adapted(kind, device, **options), data(device)
    with model.disable_adapter():
        base = model(ids).logits
    wanted, forms = model(ids).logits, list(plan_of(model).values())
    merged = bnb_core.hf.merge(model, dtype=torch.float32, bits=4, calibration=[data(device), data(device)])
    assert (merged(ids).logits - wanted).square().sum() < 0.4 * (base - wanted).square().sum()
    assert list(plan_of(merged).values()) == forms
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)), logits(merged))


@torch.no_grad()
def test_a_merge_into_4_bits_takes_inputs_of_the_dtype_that_the_model_had(device):
    base = torch.nn.Sequential(torch.nn.Conv1d(8, 8, 1), torch.nn.Linear(64, 64))
    model = get_peft_model(bnb_core.quantize(base, device=device, progress=False), LoraConfig(target_modules=["1"]))
    model.get_base_model()[1].lora_B["default"].weight.normal_(std=0.05)
    x = torch.randn(32, 8, 4, device=device) @ torch.randn(4, 64, device=device)
    with model.disable_adapter():
        before = model(x)
    wanted, merged = model(x), bnb_core.hf.merge(model, bits=4, calibration=[x])
    assert (merged(x.bfloat16()) - wanted).square().sum() < 0.4 * (before - wanted).square().sum()


def test_an_adapter_that_does_nothing_changes_no_bit():
    merged = bnb_core.hf.merge(adapted("llama", size=0), dtype=torch.float32, bits=4, calibration=[data()])
    expected = bnb_core.quantize(build("llama"), progress=False)
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ({}, {"bits": 4}, "needs calibration="),
        ({}, {"calibration": [data()]}, "or bits=4"),
        ({"bits": 8}, {"bits": 4, "calibration": [data()]}, "no 4-bit layers"),
        ({}, {"bits": 4, "calibration": [data(), {"words": data()}]}, "input_ids"),
    ],
)
def test_a_refused_merge_keeps_the_adapter(base, options, message):
    model = adapted("llama", **base)
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        bnb_core.hf.merge(model, **options)
    assert torch.equal(logits(model), before)
