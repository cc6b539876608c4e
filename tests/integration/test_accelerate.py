import pytest
import torch
from accelerate import init_empty_weights
from accelerate.utils import BnbQuantizationConfig, load_and_quantize_model
from transformers import AutoConfig, AutoModelForCausalLM

import bitsandbytes as bnb
from integration.causal_lm import SCHEMES, folder, loss, text


@pytest.mark.parametrize("scheme", ["nested", "int8"])
def test_load_and_quantize_model(shared_model, scheme, device, tmp_path):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder()), dtype=torch.bfloat16)
    model.tie_weights()
    config = BnbQuantizationConfig(bnb_4bit_compute_dtype="bf16", torch_dtype=torch.bfloat16, **SCHEMES[scheme])
    torch.save(shared_model(None, device).state_dict(), tmp_path / "weights.bin")
    # Given the string "cpu", accelerate would quantize int8 weights on a GPU and offload them.
    device_map = {"": 0 if device == "cuda" else torch.device("cpu")}
    model = load_and_quantize_model(model, config, str(tmp_path / "weights.bin"), device_map).eval()
    layer = model.model.layers[0].mlp.up_proj
    assert type(layer) is (bnb.nn.Linear8bitLt if scheme == "int8" else bnb.nn.Linear4bit)
    assert not layer.weight.is_floating_point()
    tokens = text(1, 64, device)
    assert loss(model, tokens) == pytest.approx(loss(shared_model(scheme, device), tokens), abs=0.02)


@pytest.mark.parametrize("layer", [bnb.nn.LinearNF4, bnb.nn.Linear8bitLt, bnb.nn.EmbeddingNF4, bnb.nn.Embedding8bit])
def test_layers_can_be_built_empty(layer):
    with init_empty_weights():
        weight = layer(64, 64).weight
    assert weight.is_meta
    assert vars(weight).keys() == vars(layer(64, 64).weight).keys()
