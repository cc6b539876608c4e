"""`bnb-core tune`, on a real GPU and with a made-up clock."""

import contextlib
import json
import zlib

import pytest
import torch

from backends.cuda.products import product
from bnb_core.backends import open_backend
from bnb_core.backends.cuda.backend import CudaBackend
from bnb_core.backends.cuda.matmul4 import tuned
from bnb_core.backends.cuda.matmul4.launch import Form
from bnb_core.cli import timing
from bnb_core.cli.main import main
from bnb_core.cli.tune import job, race, shapes

FORM = Form(torch.bfloat16, 1, 256, 512, 64, "nf4", False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BNB_CORE_TUNING", str(tmp_path / "plans"))
    return tmp_path / "plans"


def made_up_seconds(candidate, m):
    return 1e-4 if candidate == "gemm" and m > 100 else 2e-4 + zlib.crc32(tuned.name_of(candidate).encode()) * 1e-12


@pytest.fixture
def pretend(mocked, folder, monkeypatch):
    """The mock driver's GPU, on which a candidate takes `made_up_seconds`."""
    backend, cpu = mocked(89), torch.device("cpu")

    class Clock(list):
        add = list.append

        def seconds(self, turns):
            return [made_up_seconds(*self.pop(0)) for _ in range(len(self))]

    monkeypatch.setattr(job, "_backend", lambda name: backend)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(race, "Graphs", lambda device: Clock())
    monkeypatch.setattr(race, "preferred_dtype", lambda device: torch.bfloat16)
    monkeypatch.setattr(race, "noise", lambda device, *rest: timing.noise(cpu, *rest))
    monkeypatch.setattr(race, "weights4", lambda device, *rest: timing.weights4(cpu, *rest))
    monkeypatch.setattr(race.Race, "_calls", lambda self, x, candidate, count: (candidate, len(x)))
    return backend


def test_the_fastest_candidates_are_stored(pretend, monkeypatch, capsys):
    monkeypatch.setattr(race.Race, "_check", lambda *_: None)  # the mock computes nothing
    assert main(["tune", "--shape", "256x512", "--shape", "9 X 77", "--seconds", "1000"]) == 0
    assert "Left out, since their rows are not a multiple of 32 long: 9x77" in capsys.readouterr().out
    later = CudaBackend(pretend.gpu, tuning=tuned.load(pretend.gpu)).matmul4
    for m in tuned.LENGTHS:
        fastest = min(later.candidates(FORM, m), key=lambda each: made_up_seconds(each, m))
        assert later.choose(FORM, m, True) == CudaBackend(pretend.gpu, fastest).matmul4.choose(FORM, m, True)


def test_a_winner_with_a_wrong_result_is_not_stored(pretend, folder, monkeypatch, capsys):
    def prepare(backend, x, weight):
        return lambda *_: torch.ones(3) + (backend.matmul4.forced != "gemm")

    monkeypatch.setattr(CudaBackend, "prepare_matmul4", prepare)
    assert main(["tune", "--shape", "256x512"]) == 1
    assert "gives a wrong product" in capsys.readouterr().err
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("setting", "arguments", "message"),
    [
        pytest.param("off", [], "BNB_CORE_TUNING is off", id="turned-off"),
        pytest.param(f"{__file__}/plans", [], "set BNB_CORE_TUNING to a folder", id="cannot-write"),
        pytest.param(None, ["--shape", "8x77"], "no linear layer to tune", id="nothing-to-tune"),
    ],
)
def test_it_refuses_before_it_measures(pretend, monkeypatch, capsys, setting, arguments, message):
    monkeypatch.setattr(job, "measure", None)
    if setting:
        monkeypatch.setenv("BNB_CORE_TUNING", setting)
    assert main(["tune", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("device", "message"), [("cpu", "Only NVIDIA"), ("cuda:99", "none at"), ("gpu", "write it")])
def test_it_needs_a_gpu(capsys, device, message):
    assert main(["tune", "--device", device]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("quantized", [False, True])
def test_a_models_shapes_come_from_its_configuration(tmp_path, quantized):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    sizes = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes).to_dict()
    if quantized:
        config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert set(shapes.of_model(str(tmp_path), False)) == {(128, 128), (32, 128), (320, 128), (128, 320)}


@pytest.mark.gpu
def test_later_runs_use_the_winners_and_repeat(gpu, folder):
    assert main(["tune", "--shape", "1024x2048", "--seconds", "1"]) == 0
    first, second = (open_backend("cuda", torch.device("cuda")) for _ in range(2))
    for m in 1, 3, 30, 100, 250, 450, 5000:
        case = product(m, 1024, 2048, torch.float16)
        result = case.run(first)
        case.check(result)
        assert result.equal(case.run(second))
        assert m > 256 or first.route_matmul4(case.x, case.weight).plan.endswith("(tuned)")
