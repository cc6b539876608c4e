import copy
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

import bitsandbytes as bnb
import bitsandbytes.functional as F
from bnb_core._torch.versions import COMPILES_LAYERS
from integration.causal_lm import folder, loss, text
from integration.upstream import TESTS, run


def decoded(layer):
    if isinstance(layer, bnb.nn.Linear8bitLt):
        return F.int8_vectorwise_dequant(layer.weight.data, layer.state_dict()["SCB"])
    return F.dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()


def round_trip(weight, scheme):
    if scheme == "int8":
        return F.int8_vectorwise_dequant(*F.int8_vectorwise_quant(weight.half())[:2])
    return F.dequantize_4bit(*F.quantize_nf4(weight, compress_statistics=True))


@pytest.mark.filterwarnings("ignore:Merge lora module")
@pytest.mark.parametrize("scheme", ["nested", "int8"])
def test_qlora_lowers_the_loss_and_merges(shared_model, scheme, device):
    base, tokens = copy.deepcopy(shared_model(scheme, device)), text(1, 48, device)
    base = prepare_model_for_kbit_training(base)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj", "down_proj"]))
    layer = base.model.layers[0].mlp.down_proj
    assert type(layer).__module__ == "peft.tuners.lora.bnb"
    frozen, before = layer.base_layer.weight.clone(), loss(model, tokens)

    optimizer = bnb.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    model.train()
    for _ in range(40):
        if (current := model(tokens, labels=tokens, use_cache=False).loss) < 0.5 * before:
            break
        current.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = loss(model.eval(), tokens)
    assert after < 0.5 * before
    assert torch.equal(layer.base_layer.weight, frozen)

    # Merging quantizes the sum again, which rounds part of a small update away, and in 4 bits most of it.
    original = decoded(layer.base_layer)
    expected = round_trip(original + layer.get_delta_weight("default").detach(), scheme)
    merged = model.merge_and_unload()
    layer = merged.model.layers[0].mlp.down_proj
    assert type(layer) is (bnb.nn.Linear8bitLt if scheme == "int8" else bnb.nn.Linear4bit)
    assert (layer.weight.dtype, layer.weight.shape) == (frozen.dtype, frozen.shape)
    assert (decoded(layer) - expected).norm() < 0.1 * (expected - original).norm()
    assert loss(merged, tokens) < ((before + after) / 2 if scheme == "int8" else before)


def test_the_example(device, tmp_path):
    options = "--model", folder(), "--device", device, "--steps", 5, "--batch", 1, "--length", 64, "--output", tmp_path
    # A model may know the default text too well to gain in a few steps.
    (tmp_path / "text.txt").write_text("Seven purple walruses juggle marmalade beside the lighthouse. " * 60)
    command = TESTS.parent / "examples" / "qlora.py", *options, "--text", tmp_path / "text.txt"
    printed, plain = run(*command), run(*command, "--plain")
    curve, expected = ([*map(float, re.findall(r"step +\d+ +loss (\S+)", each))] for each in (printed, plain))
    assert len(curve) == 5
    assert "fused with its layer" in printed
    assert ("compiled, in" in printed) == COMPILES_LAYERS
    assert curve == pytest.approx(expected, rel=0.01, abs=0.002 if device == "cpu" else 0.03)
    before, after = map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before
    assert (tmp_path / "adapter_model.safetensors").exists()
