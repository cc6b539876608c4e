import copy
import gc
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import bnb_core
from bnb_core.functional import dequantize_4bit
from bnb_core.nn import Linear4bit
from cpu_plugin import SELECTION


class Model(nn.Module):
    """Has a tied head, a pair of tied layers, and a layer with two names."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3))
        self.blocks[2][0].weight = self.blocks[1][0].weight
        self.again = self.blocks[0][0]
        self.project = nn.Linear(64, 50, bias=False)
        self.project.weight = self.embed.weight
        self.classifier = nn.Linear(50, 4)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.classifier(self.project(self.again(x)))


def quantize(model, **options):
    return bnb_core.quantize(model, progress=False, **options)


def converted(model):
    return {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Linear4bit)}


def with_decoded_weights(dense, quantized):
    for name in converted(quantized):
        layer, original = quantized.get_submodule(name), dense.get_submodule(name)
        values = dequantize_4bit(layer.weight, layer.quant_state)
        original.weight.data = values if isinstance(original, nn.Linear) else values.t()
    return dense


BODY = {"blocks.0.0", "again", "blocks.1.0", "blocks.2.0"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({}, BODY, id="head-and-embedding-kept"),
        pytest.param({"quantize_head": True}, BODY | {"classifier"}, id="head-on-request"),
        pytest.param({"skip": "again"}, {"blocks.1.0", "blocks.2.0"}, id="skipped-under-both-names"),
        pytest.param({"skip": ["blocks.2"]}, {"blocks.0.0", "again"}, id="tied-to-a-skipped-layer"),
        pytest.param({"skip": ["bl*.[01]"]}, set(), id="glob"),
        pytest.param({"quant_type": "fp4", "blocksize": 128, "compress_statistics": False}, BODY, id="format"),
    ],
)
def test_which_layers_are_converted(device, options, expected):
    dense, tokens = Model(), torch.arange(6, device=device)
    model = copy.deepcopy(dense)
    assert quantize(model, device=device, **options) is model
    assert converted(model) == expected
    assert model.again is model.blocks[0][0]
    assert model.blocks[1][0].weight is model.blocks[2][0].weight
    assert model.project.weight is model.embed.weight
    for name in expected:
        state = model.get_submodule(name).quant_state
        assert (state.quant_type, state.blocksize) == (options.get("quant_type", "nf4"), options.get("blocksize", 64))
    torch.testing.assert_close(model(tokens), with_decoded_weights(dense.to(device), model)(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["state_dict", "safetensors"])
@pytest.mark.parametrize("start", ["converted", "meta"])
def test_saves_and_loads(device, tmp_path, form, start):
    model, tokens = quantize(Model(), device=device), torch.arange(6, device=device)
    with torch.device("meta" if start == "meta" else device):
        loaded = quantize(Model())
    path = str(tmp_path / "model")
    if form == "state_dict":
        torch.save(model.state_dict(), path)
        loaded.load_state_dict(torch.load(path, weights_only=True), assign=start == "meta")
    elif start == "meta":
        # The format has no ties, and a meta model has no memory to show them by.
        safetensors.torch.save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, path)
        loaded.load_state_dict(safetensors.torch.load_file(path, device=device), assign=True)
    else:
        safetensors.torch.save_model(model, path)
        safetensors.torch.load_model(loaded, path)
    assert torch.equal(loaded(tokens), model(tokens))
    assert start == "meta" or loaded.blocks[1][0].weight is loaded.blocks[2][0].weight


def test_untied_layers_share_no_memory(tmp_path):
    saved = quantize(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))).state_dict()
    safetensors.torch.save_file(saved, tmp_path / "model")
    assert safetensors.torch.load_file(tmp_path / "model").keys() == saved.keys()


def test_each_dense_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    weights, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []
    original = bnb_core.nn.params4.quantize_4bit

    def counting(*args, **kwargs):
        alive.append(sum(weight() is not None for weight in weights))
        return original(*args, **kwargs)

    monkeypatch.setattr(bnb_core.nn.params4, "quantize_4bit", counting)
    gc.disable()
    try:
        quantize(model)
    finally:
        gc.enable()
    assert alive == [3, 2, 1]


def test_transformer_layer_keeps_working_on_its_fast_path(device):
    dense = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device).eval()
    model, x = quantize(copy.deepcopy(dense)), torch.randn(2, 5, 64, device=device)
    assert converted(model) == {"linear1", "linear2"}
    with torch.no_grad():
        torch.testing.assert_close(model(x), with_decoded_weights(dense, model)(x), atol=1e-3, rtol=0)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: Doubling(8, 8), id="subclass"),
        pytest.param(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), id="parametrized"),
    ],
)
def test_unusual_layers_are_left_with_a_warning(build):
    model = nn.Sequential(build(), nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="such as '0', stay unquantized"):
        assert converted(quantize(model)) == {"1"}


def test_a_misspelt_skip_warns():
    with pytest.warns(UserWarning, match="No module matches"):
        quantize(Model(), skip=["block"])


def test_a_lone_layer_keeps_its_hooks_mode_and_bias():
    dense = nn.Linear(8, 4).eval()
    handle = dense.register_forward_hook(lambda module, inputs, output: output * 0)
    layer = quantize(dense)
    assert (type(layer), layer.training) == (Linear4bit, False)
    assert layer.bias is dense.bias
    assert not layer(torch.ones(8)).any()
    handle.remove()
    assert layer(torch.ones(8)).any()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_layer_keeps_its_save_and_load_hooks(bits):
    model, seen = nn.Sequential(nn.Linear(8, 4)), []

    def hook(module, *_):
        seen.append(module)

    handles = [
        model[0].register_state_dict_pre_hook(hook),
        model[0]._register_state_dict_hook(hook),
        model[0]._register_load_state_dict_pre_hook(hook, with_module=True),
        model[0].register_load_state_dict_post_hook(hook),
    ]
    quantize(model, bits=bits).load_state_dict(model.state_dict())
    assert not model[0].weight.is_floating_point()
    assert seen == [model[0]] * 4
    for handle in handles:
        handle.remove()
    model.load_state_dict(model.state_dict())
    assert len(seen) == 4


def test_quantizing_twice_changes_nothing(recwarn):
    model = quantize(Model())
    expected = model(torch.arange(6))
    assert torch.equal(quantize(model)(torch.arange(6)), expected)
    assert not recwarn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"bits": 3}, "bits", id="bits"),
        pytest.param({"quant_type": "int4"}, "quant_type", id="type"),
        pytest.param({"compute_dtype": torch.int8}, "compute_dtype", id="compute-dtype"),
        pytest.param({"quant_storage": torch.float32}, "Cannot quantize 1, so nothing", id="second-layer-is-ragged"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(3, 3))
    with pytest.raises(ValueError, match=message):
        quantize(model, **options)
    assert not converted(model)


@pytest.mark.parametrize(
    ("family", "sizes", "count"),
    [
        pytest.param("gpt2", {"n_embd": 32, "n_layer": 1, "n_head": 2}, 4, id="transposed-weights"),
        pytest.param("t5", {"d_model": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}, 14, id="reads-weight-dtype"),
    ],
)
def test_transformers_models(family, sizes, count):
    import transformers

    dense = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, vocab_size=50, **sizes)).eval()
    model, tokens = quantize(copy.deepcopy(dense)), torch.arange(6)[None]
    inputs = {"input_ids": tokens, "decoder_input_ids": tokens} if family == "t5" else {"input_ids": tokens}
    assert len(converted(model)) == count
    torch.testing.assert_close(model(**inputs)[0], with_decoded_weights(dense, model)(**inputs)[0], atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)])
def test_pretrained_model_matches_the_reference(gpu, dtype, tolerance):
    import transformers

    name = os.environ.get("BNB_TEST_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")
    dense = transformers.AutoModel.from_pretrained(name).to(dtype).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    by_kernels = quantize(copy.deepcopy(dense), device="cuda")
    by_reference = quantize(dense).float()
    for layer in converted(by_reference):
        assert torch.equal(by_kernels.get_submodule(layer).weight.data.cpu(), dense.get_submodule(layer).weight.data)
    for sentences in (["Hello."], ["The quick brown fox jumps over the lazy dog by the river."] * 16):
        batch = tokenizer(sentences, return_tensors="pt")
        with torch.no_grad():
            expected = by_reference(**batch).last_hidden_state
            found = by_kernels(**batch.to("cuda")).last_hidden_state.cpu()
        assert (found - expected).norm() < tolerance * expected.norm()


def test_demo_answers_sensibly():
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    command = [sys.executable, demo, "--device", "cpu", "--tokens", "10", "--prompt", "What is the capital of France?"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Paris" in output
    assert ("kernels of the cpu plugin" if SELECTION.level else "the PyTorch reference") in output
    before, after = map(int, re.search(r"(\d+) MB before, (\d+) MB after", output).groups())
    assert after < before / 2
