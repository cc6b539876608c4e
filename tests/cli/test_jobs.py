"""What `bnb-core quantize` writes is what `bnb_core.quantize` gives, and `evaluate` agrees with its report."""

import json
import math
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bnb_core
import bnb_core.hf
from bnb_core.hf.streaming.original import Checkpoint
from bnb_core.hf.streaming.samples import Samples
from hf import tiny
from integration import upstream


def load(folder, device="cpu"):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(folder, device_map=device)


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "arguments", "options"),
    [
        pytest.param("llama", [], {"method": "search"}, id="search-by-default"),
        pytest.param("qwen2", ["--bits", 8], {"bits": 8}, id="int8"),
        pytest.param("gpt2", ["--method", "nearest"], {}, id="transposed"),
        pytest.param(
            "qwen2", ["--skip", "mlp", "*.0.*.q_proj"], {"method": "search", "skip": ["mlp", "*.0.*.q_proj"]}, id="skip"
        ),
        pytest.param("mixtral", [], {"method": "search"}, id="experts"),
    ],
)
def test_without_text(command, saved, tmp_path, device, kind, arguments, options):
    status, out, err = command("quantize", saved(kind), tmp_path / "a" / "b", "--device", device, *arguments)
    assert (status, "Size" in out, "100%" in err) == (0, True, True), err
    assert_same(load(tmp_path / "a" / "b", device), bnb_core.quantize(load(saved(kind)), device=device, **options))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "a" / "b").chat_template
    files = list((tmp_path / "a" / "b").iterdir())
    assert len({file.stat().st_mode for file in files}) == 1, "only files, which all can read alike"


def test_named_chat_templates_are_kept(command, saved, tmp_path):
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    templates = {"default": "plain", "tool_use": "tools"}
    transformers.AutoTokenizer.from_pretrained(folder, chat_template=templates).save_pretrained(folder)
    assert command("quantize", folder, tmp_path / "out")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates


@tiny.needs_loader
def test_shards_do_not_grow_with_the_depth(command, tmp_path):
    tiny.build("llama", num_hidden_layers=16).save_pretrained(tmp_path / "deep", max_shard_size="1MB")
    assert command("quantize", tmp_path / "deep", tmp_path / "out", "--device", "cpu")[0] == 0
    sizes = [file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")]
    assert max(sizes) < sum(sizes) / 2
    assert_same(load(tmp_path / "out"), bnb_core.quantize(load(tmp_path / "deep"), method="search"))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "gpt_oss", "opt"])
def test_with_text(command, saved, text, tmp_path, device, kind):
    options = "--calibration", text, "--device", device, "--samples", 14, "--length", 32
    status, out, err = command("quantize", saved(kind), tmp_path / "out", *options)
    assert status == 0, err
    samples = Samples(Checkpoint(str(saved(kind))), str(text), 16, 32, 0)
    calibration, held_out = samples.rows[:14], samples.batches(samples.rows[14:], with_logits=True)
    calibration = samples.batches(calibration, with_logits=False)
    expected = bnb_core.quantize(load(saved(kind)), method="calibrated", calibration=calibration, device=device)
    assert_same(load(tmp_path / "out", device), expected)
    found = bnb_core.evaluate(expected, load(saved(kind), device), held_out)
    reported = float(re.search(r"KL divergence +(\S+)", out)[1])
    assert reported == pytest.approx(found.kl_divergence, abs=1e-4)
    assert float(re.search(r"Perplexity +([\d.]+)", out)[1]) == pytest.approx(found.perplexity, rel=1e-3)


def test_a_model_that_generates_nothing_is_calibrated_on_all_the_text(command, saved, text, tmp_path):
    status, out, err = command("quantize", saved("bert"), tmp_path / "out", "--calibration", text)
    assert (status, "'calibrated'" in out, "Perplexity" in out) == (0, True, False), err
    assert load(tmp_path / "out").is_quantized


def test_a_checkpoint_under_old_names(command, saved, tmp_path):
    folder = shutil.copytree(saved("gpt2"), tmp_path / "old")
    tensors = {
        key.removeprefix("transformer."): each for key, each in load_file(saved("gpt2") / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert command("quantize", folder, tmp_path / "out", "--device", "cpu")[0] == 0
    assert_same(load(tmp_path / "out"), bnb_core.quantize(load(saved("gpt2")), method="search"))


@pytest.mark.parametrize("bits", [4, 8])
def test_evaluate(command, saved, text, tmp_path, device, bits):
    options = "--bits", bits, "--method", "nearest", "--calibration", text, "--device", device
    assert "KL divergence" in command("quantize", saved("llama"), tmp_path / "out", *options)[1]
    arguments = "evaluate", tmp_path / "out", "--against", saved("llama"), "--text", text, "--device", device
    status, out, err = command(*arguments, "--json")
    assert status == 0, err
    tokens = transformers.AutoTokenizer.from_pretrained(saved("llama"))(text.read_text("utf-8"), return_tensors="pt")
    expected = bnb_core.evaluate(load(tmp_path / "out", device), load(saved("llama"), device), [tokens])
    found = json.loads(out)
    assert found.pop("layer_errors") == pytest.approx(expected.layer_errors, rel=1e-3)
    assert found == pytest.approx({name: getattr(expected, name) for name in found}, rel=1e-3)
    assert f"{expected.kl_divergence:.4f} nats" in command(*arguments)[1]


def test_no_kernel_is_fetched_from_the_hub(command, saved, text, tmp_path, monkeypatch):
    """transformers does so by default, and raises if it is offline."""
    fetches = []
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *a, **k: fetches.append(a), raising=False)
    assert command("quantize", saved("llama"), tmp_path / "out")[0] == 0
    assert command("evaluate", tmp_path / "out", "--against", saved("llama"), "--text", text)[0] == 0
    assert not fetches


_LOSS = """
import sys, torch, transformers, bitsandbytes
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map=sys.argv[2])
ids = torch.arange(96, device=sys.argv[2])[None]
print(bitsandbytes.__version__, model(ids, labels=ids).loss.item())
"""


def test_upstream_gets_the_same_perplexity(command, saved, text, tmp_path, device, pytestconfig):
    assert command("quantize", saved("llama"), tmp_path / "out", "--calibration", text, "--device", device)[0] == 0
    path = [upstream.installed(pytestconfig.cache)]
    version, loss = upstream.run("-c", _LOSS, tmp_path / "out", device, path=path, BNB_CUDA_VERSION="").split()[-2:]
    model, ids = load(tmp_path / "out", device), torch.arange(96, device=device)[None]
    assert (model.model.layers[0].mlp.up_proj.quant_state.scales().plain() < 0).any()
    assert version == upstream.VERSION
    assert math.exp(float(loss)) == pytest.approx(math.exp(model(ids, labels=ids).loss.item()), rel=2e-3)


@pytest.mark.parametrize(
    ("kind", "dtype", "key", "sizes"),
    [
        ("t5", torch.float16, "encoder.block.1.layer.1.DenseReluDense.wo.weight", {"num_layers": 2, "d_ff": 64}),
        (
            "ernie4_5_moe",
            torch.bfloat16,
            "model.layers.1.mlp.gate.weight",
            {"num_hidden_layers": 2, "intermediate_size": 64, "moe_intermediate_size": 64, "moe_num_experts": 8},
        ),
    ],
)
@tiny.needs_loader
def test_weights_that_a_model_keeps_in_float32_are_not_rounded(command, tmp_path, kind, dtype, key, sizes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=96, hidden_size=80, **sizes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    auto.from_config(config, dtype=dtype).save_pretrained(tmp_path / "model")
    model = load(tmp_path / "model")
    if model.get_parameter(key).dtype is not torch.float32:
        pytest.skip("this transformers loads it in 16 bits")
    exact = torch.randn_like(model.get_parameter(key))
    model.get_parameter(key).data = exact
    model.save_pretrained(tmp_path / "model")
    assert command("quantize", tmp_path / "model", tmp_path / "out", "--device", "cpu")[0] == 0
    assert torch.equal(load(tmp_path / "out").get_parameter(key), exact)


def test_layers_that_share_keys_and_values_see_every_token(saved, text):
    if "gemma4_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no Gemma 4")
    checkpoint, shapes = Checkpoint(str(saved("gemma4_text"))), []
    samples, model = Samples(checkpoint, str(text), 4, 32, 0), checkpoint.load()
    model.model.layers[-1].mlp.register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape[:2]))
    (batch,) = samples.batches(samples.rows, with_logits=False)
    assert (model(**batch).logits.shape[:2], shapes) == ((4, 1), [(4, 32)])
