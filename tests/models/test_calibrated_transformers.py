"""Calibration of transformers' models, whose blocks pass masks, caches, position biases and routed tokens."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import bnb_core
from bnb_core import functional as F
from models import test_experts

pytestmark = pytest.mark.filterwarnings("error:.*reruns all earlier ones")

DENSE = {
    "llama": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2},
    "gpt2": {"n_embd": 64, "n_layer": 3, "n_head": 2},
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
}


def build(kind):
    if kind not in DENSE:
        return test_experts.build(kind)
    config = AutoConfig.for_model(kind, vocab_size=96, bos_token_id=1, eos_token_id=1, **DENSE[kind])
    return (AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM).from_config(config).eval()


def batch(kind):
    """Of few distinct tokens, which gives the inputs of random layers some structure."""
    inputs = {"input_ids": torch.randint(12, (8, 48)), "attention_mask": torch.ones(8, 48, dtype=torch.int64)}
    inputs["attention_mask"][0, 30:] = 0
    return inputs | ({"labels": torch.randint(12, (8, 20))} if kind == "t5" else {})


def quantized(dense, device, **options):
    return bnb_core.quantize(copy.deepcopy(dense), device=device, progress=False, **options)


@pytest.mark.parametrize("kind", [*DENSE, "mixtral", "gpt_oss"])
def test_it_halves_the_divergence(device, kind):
    dense, held_out = build(kind), [batch(kind)]
    best = quantized(dense, device, method="calibrated", calibration=[batch(kind), batch(kind)])
    nearest, best = (
        bnb_core.evaluate(each, dense, held_out, progress=False) for each in (quantized(dense, device), best)
    )
    assert best.kl_divergence < 0.5 * nearest.kl_divergence
    assert best.size == pytest.approx(nearest.size, rel=1e-3)
    for name, error in best.layer_errors.items():
        if name.endswith("experts"):
            assert error < 0.7 * nearest.layer_errors[name]


def test_experts_that_saw_few_tokens_are_searched():
    dense = build("qwen3_moe")
    stack = dense.model.layers[0].mlp.experts.gate_up_proj
    model = quantized(dense, "cpu", method="calibrated", calibration=[torch.full((2, 64), 7)])  # two experts get all
    layer = model.model.layers[0].mlp.experts.up
    found, searched = (
        (F.dequantize_4bit(*each) - stack).square().sum((1, 2))
        for each in ((layer.weight, layer.quant_state), F.search_4bit(stack, compress_statistics=True))
    )
    assert (found < 1.005 * searched).sum() == 6


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_is_partly_quantized(device, bits):
    dense, held_out = build("llama"), [batch("llama")]
    partly = quantized(dense, device, bits=bits, skip="mlp")
    best = quantized(partly, device, method="calibrated", calibration=[batch("llama")])
    before, nearest, best = (
        bnb_core.evaluate(each, dense, held_out, progress=False).layer_errors
        for each in (partly, quantized(partly, device), best)
    )
    assert {name: best[name] for name in before} == pytest.approx(before)
    assert all(best[name] < nearest[name] for name in best if name.endswith("up_proj"))


def test_experts_are_not_calibrated_on_padding():
    dense, ids, mask = build("mixtral"), torch.randint(96, (32, 32)), (torch.arange(32) < 16).expand(32, 32)
    inputs = ({"input_ids": ids.where(mask, pad), "attention_mask": mask} for pad in (0, 5))
    one, other = (quantized(dense, "cpu", method="calibrated", calibration=[each]).state_dict() for each in inputs)
    assert all(torch.equal(one[key], other[key]) for key in one if key.startswith("model.layers.0."))


@torch.no_grad()
def test_a_mamba_runs():
    config = AutoConfig.for_model("mamba", vocab_size=96, hidden_size=64, num_hidden_layers=2)
    dense, ids = AutoModelForCausalLM.from_config(config).eval(), torch.randint(96, (2, 8))
    found, exact = quantized(dense, "cpu")(ids).logits, dense(ids).logits
    assert 0 < (found - exact).norm() < 0.3 * exact.norm()
