"""Other readers decode what `bnb-core quantize` writes, in which half the scales are negative."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from clients import models, test_unsloth, test_vllm

STACKED = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]


@pytest.fixture(scope="module")
def searched(llama, tmp_path_factory):
    """The folder, and its model with the weights decoded."""
    from transformers import AutoModelForCausalLM

    import bnb_core
    from bnb_core.cli.main import main

    folder = str(tmp_path_factory.mktemp("searched"))
    assert main(["quantize", llama, folder, "--method", "search", "--device", "cpu"]) == 0
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    assert 0.3 < (model.get_submodule(STACKED[0]).quant_state.scales().plain() < 0).float().mean() < 0.7
    return folder, bnb_core.dequantize(model, torch.float32).float().requires_grad_(False)


def in_vllm(folder, device):
    sys.meta_path.insert(0, test_vllm.Engine(device))
    saved = {key: each for file in Path(folder).glob("*.safetensors") for key, each in load_file(file).items()}
    saved = {key: each for name in STACKED for key, each in saved.items() if key.startswith(name)}
    x = torch.randn(16, test_vllm.COLUMNS).bfloat16()
    with torch.inference_mode():
        return x, test_vllm.stacked_products("_quantized_4bit_generator", saved, x.to(device))[0]


def test_vllms_loader(both, searched, device):
    folder, decoded = searched
    for x, y in both(in_vllm, folder, device):
        assert models.error(y, torch.cat([decoded.get_submodule(name)(x.float()) for name in STACKED], 1)) < 0.01


def in_unsloth(folder, device):
    model, _ = test_unsloth.load(folder, device)
    return models.bits_per_weight(model), test_unsloth.generated(model, device)


@pytest.mark.parametrize(
    ("device", "variables"),
    [
        pytest.param("cpu", {"UNSLOTH_FORCE_CPU": "1"}, id="cpu"),
        pytest.param("cuda", {}, id="triton", marks=pytest.mark.gpu),
    ],
)
def test_unsloths_loader(both, searched, device, variables):
    """On a GPU it decodes by kernels of its own."""
    folder, decoded = searched
    exact = test_unsloth.logits_of(decoded, "cpu")
    for bits, logits in both(in_unsloth, folder, device, **variables):
        models.assert_packed(bits)
        assert models.error(logits, exact) < 0.03
