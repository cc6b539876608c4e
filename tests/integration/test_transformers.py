"""`BitsAndBytesConfig`, with nothing of ours named."""

import copy

import pytest
import torch

import bitsandbytes as bnb
from integration.causal_lm import SCHEMES, load, loss, text

pytestmark = pytest.mark.parametrize("scheme", SCHEMES)
# How much each scheme may add to the loss of a small model.
HARM = {"nf4": 0.3, "fp4": 0.5, "nested": 0.3, "int8": 0.05}


def test_layers_are_quantized_and_the_loss_stays_near(shared_model, scheme, device):
    model, dense = shared_model(scheme, device), shared_model(None, device)
    layers = [each for each in model.model.modules() if isinstance(each, torch.nn.Linear)]
    assert {type(each) for each in layers} == {bnb.nn.Linear8bitLt if scheme == "int8" else bnb.nn.Linear4bit}
    for layer in layers:
        assert layer.weight.nbytes * (1 if scheme == "int8" else 2) == layer.in_features * layer.out_features
        if scheme != "int8":
            state = layer.weight.quant_state
            assert (state.quant_type, state.nested) == (SCHEMES[scheme]["bnb_4bit_quant_type"], scheme == "nested")
    tokens = text(2, 128, device)
    assert abs(loss(model, tokens) - loss(dense, tokens)) < HARM[scheme]


def test_generate(shared_model, scheme, device):
    model, prompt = shared_model(scheme, device), text(2, 24, device)
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=8, max_new_tokens=8, do_sample=False
    )
    assert tokens.shape == (2, 32)
    # The unquantized model finds the continuation likelier than what people wrote.
    dense, labels = shared_model(None, device), tokens.masked_fill(torch.arange(32, device=device) < 24, -100)
    with torch.no_grad():
        assert dense(tokens, labels=labels).loss < 0.7 * loss(dense, prompt)


@torch.no_grad()
def test_save_and_reload(shared_model, scheme, device, tmp_path):
    model, tokens = shared_model(scheme, device), text(1, 32, device)
    expected = model(tokens).logits
    copy.deepcopy(model).save_pretrained(tmp_path)  # saving changes the config
    assert torch.equal(load(None, device, source=tmp_path)(tokens).logits, expected)


def test_dequantize(shared_model, scheme, device):
    quantized, tokens = shared_model(scheme, device), text(2, 128, device)
    model = copy.deepcopy(quantized).dequantize()
    assert {type(each) for each in model.modules() if isinstance(each, torch.nn.Linear)} == {torch.nn.Linear}
    assert loss(model, tokens) == pytest.approx(loss(quantized, tokens), abs=0.05)
