"""A job that cannot be done says why in one line, and leaves nothing."""

import errno
import gzip
import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture
def refused(command, tmp_path):
    def check(message, model, *options, status=1, early=True):
        found, out, err = command("quantize", model, tmp_path / "new" / "out", *options)
        lines = err.splitlines()
        assert (found, out) == (status, "")
        assert lines[-1].startswith("bnb-core: error: ")
        assert message in lines[-1]
        assert len(lines) == 1 or not early
        assert not (tmp_path / "new").exists()

    return check


@pytest.fixture
def edited(saved, tmp_path):
    def edit(**config):
        folder = shutil.copytree(saved("llama"), tmp_path / "model")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
        return folder

    return edit


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b"\xef\xbb\xbf\r\n \r\n", "is empty", id="empty"),
        pytest.param(b"the fox", "it has 3 tokens, and at least 1024", id="short"),
        pytest.param("café au lait".encode("cp1252"), "save it as UTF-8", id="legacy-encoding"),
        pytest.param(gzip.compress(b"the fox"), "unpack it", id="compressed"),
        pytest.param(b'{"text": "a"}\n\n{"text": "b', "Line 3 of", id="cut-off"),
        pytest.param(b'{"prompt": "a"}', "only the keys ['prompt']", id="other-keys"),
        pytest.param(b'{"messages": ["a"]}', 'objects with "role"', id="bad-messages"),
        pytest.param(b'{"messages": [{"role": "user", "value": "a"}]}', 'and "content"', id="no-content"),
        pytest.param(b'{"text": ["a"]}', "not a string", id="a-list-as-text"),
        pytest.param(b'{"text": null}\n{"text": "the fox"}', "it has 3 tokens", id="null-is-empty"),
        pytest.param(b"the fox\nthe dog\0", "Line 2 of", id="nul"),
        pytest.param(b'[{"text": "a"}]', "not a JSON object", id="an-array"),
    ],
)
def test_bad_text(refused, saved, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    refused(message, saved("llama"), "--calibration", tmp_path / "text")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "calibrated"], "add --calibration FILE"),
        (["--method", "search", "--bits", 8], "only to --bits 4"),
        (["--device", "gpu"], "Cannot use --device gpu"),
        (["--skip", "layers"], "no linear layers to quantize"),
    ],
)
def test_bad_options(refused, saved, options, message):
    refused(message, saved("llama"), *options)


def test_bad_models(refused, edited, text, tmp_path):
    folder = edited()
    refused("is not a folder", tmp_path / "absent")
    refused("has no config.json", tmp_path)
    (folder / "tokenizer.json").write_text("{broken")
    refused("Cannot read the tokenizer", folder, "--calibration", text)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    refused("tokenizer", folder, "--calibration", text)
    file = folder / "model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(file).items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, file, {"format": "pt"})
    refused("lacks 1 of its model's tensors, such as model.layers.1.mlp.up_proj.weight", folder)
    file.write_bytes(file.read_bytes()[:-100])
    refused("Cannot read the weights", folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", torch.full((256, 128), torch.nan), "up_proj.weight holds a NaN"),
        ("model.norm.weight", torch.full((128,), torch.inf), "norm.weight holds a NaN or an infinity"),
        ("model.layers.1.mlp.up_proj.weight", torch.ones(64, 128), "(64, 128), but config.json asks for (256, 128)"),
        ("model.layers.1.mlp.up_proj.SCB", torch.ones(256), "already quantized"),
    ],
)
def test_bad_weights(refused, edited, key, value, message):
    file = edited() / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items()} | {key: value}, file, {"format": "pt"})
    refused(message, file.parent, early=False)


@pytest.mark.filterwarnings("default:.*are left out")
def test_tensors_that_the_model_has_no_place_for(command, edited, tmp_path):
    status, _, err = command("quantize", edited(num_hidden_layers=1), tmp_path / "out")
    assert (status, "warning: 9 tensors" in err, "model.layers.1." in err) == (0, True, True)


def test_evaluating_against_another_model(command, saved, text):
    status, _, err = command("evaluate", saved("llama"), "--against", saved("gpt2"), "--text", text)
    assert (status, "pass the model that it was made from" in err) == (1, True)


@pytest.mark.parametrize(
    ("config", "key"),
    [({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight"), ({"hidden_size": 64}, "lm_head.weight")],
)
def test_evaluating_against_another_size(command, saved, edited, text, config, key):
    status, _, err = command("evaluate", edited(**config), "--against", saved("llama"), "--text", text)
    assert (status, f"such as {key}; pass the model that it was made from" in err, err.count("\n")) == (1, True, 1)


def test_an_old_transformers(refused, saved, monkeypatch):
    monkeypatch.setattr("bnb_core.cli.jobs.transformers.__version__", "4.57.6")
    refused("needs transformers 5.17 or later", saved("llama"))


def test_a_quantized_model(refused, edited):
    refused("already quantized", edited(quantization_config={"quant_method": "gptq", "bits": 4}))


def test_a_models_own_code_runs_only_on_request(refused, command, edited, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    folder = edited(model_type="own", auto_map=auto_map, architectures=["Own"])
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    refused("add --trust-remote-code", folder)
    assert not (tmp_path / "ran").exists()
    assert command("quantize", folder, tmp_path / "out", "--trust-remote-code", "--traceback")[0] == 0
    assert (tmp_path / "ran").exists()
    assert (tmp_path / "out" / "own.py").exists()


@pytest.mark.parametrize(("name", "message"), [("notes.txt", "not an empty folder"), (".unfinished", "was killed")])
def test_a_folder_in_use_is_left_alone(command, saved, tmp_path, name, message):
    (tmp_path / name).write_text("mine")
    status, _, err = command("quantize", saved("llama"), tmp_path)
    assert (status, message in err, err.count("\n")) == (1, True, 1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_disk_that_is_too_small(refused, saved, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=150_000))
    refused("needs 0.2 MB", saved("llama"))


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def _in_the_foreground():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_in_the_foreground")
@pytest.mark.parametrize(
    ("event", "status", "message"),
    [
        pytest.param(fill_the_disk, 1, "No space left", id="full-disk"),
        pytest.param(lambda: signal.raise_signal(signal.SIGINT), 130, "Interrupted", id="ctrl-c"),
        pytest.param(lambda: signal.raise_signal(signal.SIGTERM), 143, "Interrupted", id="terminated"),
    ],
)
def test_a_run_that_stops_midway(refused, saved, tmp_path, monkeypatch, event, status, message):
    def save(tensors, file, metadata):
        save_file(tensors, file, metadata)
        assert not [*tmp_path.rglob("config.json"), *tmp_path.rglob("*.safetensors")], "in case it is killed"
        event()

    folder = saved("llama")
    monkeypatch.setattr("bnb_core.hf.streaming.shards.save_file", save)
    refused(message, folder, status=status, early=False)
