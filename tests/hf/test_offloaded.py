"""`quantize` takes a model that accelerate has offloaded."""

import pytest
import torch
from accelerate import cpu_offload, disk_offload
from transformers import AutoModelForCausalLM

import bnb_core
import bnb_core.hf
from hf.tiny import build, needs_loader, tokens

KINDS = [("qwen2", 4), ("llama", 8), pytest.param("gpt_oss", 4, marks=needs_loader)]


@torch.no_grad()
def logits(model, device):
    return model(tokens(device)).logits.cpu()


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize(("kind", "bits"), KINDS)
def test_every_layer_is_quantized(device, tmp_path, kind, bits, place):
    model = build(kind)
    cpu_offload(model, device) if place == "cpu" else disk_offload(model, tmp_path, device)
    bnb_core.quantize(model, bits=bits, progress=False)
    expected = bnb_core.quantize(build(kind), bits=bits, device=device, progress=False)
    assert [type(each) for each in model.modules()] == [type(each) for each in expected.modules()]
    for _ in range(2):
        torch.testing.assert_close(logits(model, device), logits(expected, device), atol=1e-4, rtol=0)
    assert not any(parameter.is_cuda for parameter in model.parameters())


@needs_loader
@pytest.mark.parametrize(("kind", "bits"), KINDS)
def test_a_model_that_was_loaded_onto_the_disk_is_quantized_and_saved(tmp_path, kind, bits):
    build(kind).save_pretrained(tmp_path / "dense")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0"), "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", **options)
    bnb_core.quantize(model, bits=bits, progress=False).save_pretrained(tmp_path / "quantized")
    expected = logits(bnb_core.quantize(build(kind), bits=bits, progress=False), "cpu")
    for each in model, bnb_core.hf.from_pretrained(AutoModelForCausalLM, tmp_path / "quantized", device_map="cpu"):
        assert torch.equal(logits(each, "cpu"), expected)


def test_blocks_that_are_offloaded_in_one_piece_are_refused():
    model = cpu_offload(build("qwen2"), "cpu", preload_module_classes=["Qwen2MLP"])
    with pytest.raises(ValueError, match=r"offloads model\.layers\.0\.mlp in one piece"):
        bnb_core.quantize(model)
