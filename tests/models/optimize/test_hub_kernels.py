"""Models whose norms and activations transformers has given kernels from the hub, as it does by default on a GPU."""

import copy
from types import MethodType

import pytest
import torch
import transformers
from peft import get_peft_model
from torch import nn

import bnb_core
from models.optimize.families import DECODER, adapt, assert_same_step, base_model, batch, lora, obstacles, quantized
from models.optimize.rerun import on_the_cpu_too

if not hasattr(transformers.PreTrainedModel, "reset_kernels"):
    pytest.skip("this transformers uses no kernels from the hub unless asked to", allow_module_level=True)
kernels = pytest.importorskip("kernels")
pytestmark = pytest.mark.torch_since("2.8")


class Norm(nn.Module):
    def forward(self, hidden_states):
        return nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Activation(nn.Module):
    def forward(self, input):
        return input * input.sigmoid()


class Repository:
    """Stands in for the hub."""

    def __init__(self, layer):
        self.load = lambda: layer


@pytest.fixture(autouse=True)
def _hub(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    layers = {"RMSNorm": Repository(Norm), "SiLU": Repository(Activation)}
    mapping = {name: {"cpu": each, "cuda": each} for name, each in layers.items()}
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_mapping_transformers", lambda: mapping)
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield


def loaded(model, folder, device="cpu"):
    model.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    assert kernels.get_kernelized_layers(model).layers
    return model


def test_blocks_are_compiled_and_generation_is_recorded(device, compiler, tmp_path):
    plain = adapt(loaded(quantized(device=device), tmp_path, device))
    fast = bnb_core.optimize(copy.deepcopy(plain), compiler=compiler)
    for model in plain, fast:
        model.eval().train()  # each change of mode hands the kernels out anew
    assert_same_step(plain, fast, batch("llama", device), tolerance=2e-3)
    prompt = batch("llama", device)["input_ids"]
    options = {"input_ids": prompt, "min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    with on_the_cpu_too():
        assert torch.equal(fast.eval().generate(**options), plain.eval().generate(**options))
        assert "for 3 token(s)" in str(bnb_core.explain(fast))
        assert not any(obstacles(fast).values())
    assert kernels.get_kernelized_layers(plain).layers


def test_evaluating_leaves_a_model_its_kernels_for_training(tmp_path):
    model = loaded(quantized(), tmp_path).train()
    model.model.norm.eval()
    bnb_core.evaluate(model, base_model("llama", 2), [batch()["input_ids"]])
    assert (model.kernels_mode, model.training, model.model.norm.training) == (kernels.Mode.TRAINING, True, False)


def test_evaluating_restores_a_model_inside_its_reference(tmp_path):
    model = loaded(quantized(), tmp_path)
    wrapper = get_peft_model(model, lora(task_type="CAUSAL_LM"))
    modes = [each.training for each in wrapper.modules()]
    bnb_core.evaluate(model, wrapper, [batch()["input_ids"]])
    assert [each.training for each in wrapper.modules()] == modes
    assert (wrapper.training, model.training, model.kernels_mode) == (True, False, kernels.Mode.INFERENCE)


def test_generation_is_recorded_without_a_compiler(tmp_path):
    model = bnb_core.optimize(loaded(quantized(), tmp_path), compiler=None)
    with on_the_cpu_too():
        model.generate(batch()["input_ids"], min_new_tokens=4, max_new_tokens=4)
        assert "for 3 token(s)" in str(bnb_core.explain(model))


def test_a_short_convolution_does_not_keep_them(tmp_path):
    config = transformers.Lfm2Config(**DECODER, num_hidden_layers=2, full_attn_idxs=[1])
    dense = loaded(transformers.AutoModelForCausalLM.from_config(config), tmp_path)
    model = bnb_core.optimize(bnb_core.quantize(dense, progress=False), compiler="eager")
    assert not kernels.get_kernelized_layers(model).layers


def test_they_stay_in_a_model_with_a_scan(tmp_path):
    config = transformers.Qwen3_5TextConfig(**DECODER, num_hidden_layers=4)
    dense = loaded(transformers.AutoModelForCausalLM.from_config(config).eval(), tmp_path)
    model = bnb_core.optimize(bnb_core.quantize(dense, progress=False), compiler="eager")
    assert kernels.get_kernelized_layers(model).layers


def test_a_forward_of_the_users_stays(tmp_path):
    model = loaded(quantized(), tmp_path)
    norm, tokens = model.model.layers[0].input_layernorm, batch()["input_ids"]
    norm.forward = MethodType(lambda self, x: 2 * Norm.forward(self, x), norm)
    expected = model(tokens).logits
    torch.testing.assert_close(bnb_core.optimize(model, compiler="eager")(tokens).logits, expected)
    assert "kernel from the hub" in obstacles(model)["model.layers.0"]
