import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM

import bnb_core
import bnb_core.hf
from hf.tiny import build, logits


def adapted(kind="llama", bits=4, dtype=torch.float32, size=0.02, **options):
    model = bnb_core.quantize(build(kind, dtype), bits=bits, progress=False)
    model = get_peft_model(model, LoraConfig(**{"target_modules": "all-linear"} | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name or "modules_to_save" in name:
            parameter.data += size * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("llama", {}, id="lora"),
        pytest.param("gpt2", {}, id="transposed"),
        pytest.param("llama", {"use_dora": True}, id="dora"),
        pytest.param("llama", {"use_rslora": True, "target_modules": ["v_proj"]}, id="some-layers"),
        pytest.param("qwen2", {"lora_bias": True, "target_modules": ["v_proj"]}, id="bias"),
        pytest.param("qwen2", {"target_modules": ["v_proj", "lm_head"], "modules_to_save": ["norm"]}, id="dense-too"),
        pytest.param("llama", {"target_modules": ["v_proj", "embed_tokens"]}, id="tied-embedding"),
        pytest.param("llama", {"target_modules": ["lm_head"]}, id="tied-head"),
        pytest.param("llama", {"target_modules": ["lm_head", "embed_tokens"]}, id="both-tied"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied)")
def test_the_merged_model_is_the_adapted_one(device, tmp_path, kind, options):
    model = adapted(kind, **options).to(device)
    expected = logits(model)
    merged = bnb_core.hf.merge(model, dtype=torch.float32)
    torch.testing.assert_close(logits(merged), expected, atol=1e-3, rtol=0)
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)), logits(merged))


@pytest.mark.filterwarnings("ignore:Merge lora")
def test_a_small_adapter_survives_where_peft_loses_it():
    model = adapted(size=0.002)
    with model.disable_adapter():
        base = logits(model)
    effect = logits(model) - base

    def kept(merged):
        return ((logits(merged).float() - base) * effect).sum() / effect.square().sum()

    assert kept(copy.deepcopy(model).merge_and_unload()) < 0.5
    assert kept(bnb_core.hf.merge(model, dtype=torch.float16)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("loaded", "expected"), [(torch.float16, torch.float16), (torch.float32, torch.bfloat16)])
def test_the_default_is_16_bits(bits, loaded, expected):
    model = prepare_model_for_kbit_training(bnb_core.quantize(build("llama", loaded), bits=bits, progress=False))
    merged = bnb_core.hf.merge(get_peft_model(model, LoraConfig(target_modules=["q_proj"])))
    assert {parameter.dtype for parameter in merged.parameters()} == {expected}
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert not merged.is_quantized


def test_only_the_named_adapter_is_merged():
    model = adapted()
    model.add_adapter("other", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.set_adapter("other")
    expected = logits(model)
    model.set_adapter("default")
    merged = bnb_core.hf.merge(model, dtype=torch.float32, adapters=["other"])
    torch.testing.assert_close(logits(merged), expected, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_what_cannot_be_merged_is_left_as_it_was():
    base = bnb_core.quantize(build("llama"), progress=False)
    with pytest.raises(TypeError, match=r"bnb_core\.dequantize"):
        bnb_core.hf.merge(base)
    with pytest.raises(ValueError, match="not a LoRA"):
        bnb_core.hf.merge(get_peft_model(base, IA3Config()))
    with pytest.raises(ValueError, match="no bias to take"):
        bnb_core.hf.merge(adapted(lora_bias=True))
    model = adapted()
    with pytest.raises(ValueError, match="adapter's name"):
        bnb_core.hf.merge(model, adapters=["other"])
    model.get_base_model().model.layers[1].mlp.up_proj.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.lora_A.*not finite"):
        bnb_core.hf.merge(model)
    assert model.get_base_model().is_quantized


def test_a_model_with_adapters_is_not_quantized():
    model = get_peft_model(build("llama"), LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    before = logits(model)
    with pytest.raises(ValueError, match=r"v_proj\.lora_A\.default is part of an adapter"):
        bnb_core.quantize(model)
    assert torch.equal(logits(model), before)
