import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from bnb_build.install import fitting
from bnb_core.__main__ import main
from bnb_core.backends import Backend, using
from bnb_core.cli import timing
from bnb_core.cli.doctor import bench, trial
from bnb_core.cli.doctor.machine import Card, Driver


@pytest.fixture
def doctor(site, mock_driver, capsys):
    """Runs the command in both forms. Returns its exit status, its JSON and its text."""

    def run(arguments=""):
        status = main(["doctor", "--json", *arguments.split()])
        findings = json.loads(capsys.readouterr().out)
        assert main(["doctor", *arguments.split()]) == status
        return status, findings, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("arguments", "selected", "fix"),
    [
        pytest.param("--torch-cuda 12.4 --arch sm_90 --driver 12.0", "cu128", None, id="served"),
        pytest.param("--torch-cuda cu124 --arch 8.6 --driver 12.2", "cu128", None, id="other-spellings"),
        pytest.param("--torch-cuda 12.4", "cu128", None, id="the-rest-from-this-machine"),
        pytest.param("--torch-cuda 11.8 --arch sm_80 --driver 12.0", None, "./plugins/cu118", id="missing"),
        pytest.param("--torch-cuda 12.8 --arch sm_90 --driver 11.8", None, None, id="driver-too-old"),
        pytest.param("--torch-cuda 12.8 --arch sm_35 --driver 12.8", None, None, id="unknown-gpu"),
    ],
)
def test_answer_for_another_machine(doctor, install, arguments, selected, fix):
    install("12.8")
    status, findings, text = doctor(arguments)
    assert (status, findings["selected"], findings["trial"]) == (0 if selected else 1, selected, None)
    assert findings["fix"] == (fix and f"pip install --no-deps {fix}")
    (candidate,) = findings["candidates"]
    assert (candidate["name"], candidate["usable"]) == ("cu128", bool(selected))
    assert candidate["reason"] in text
    assert (findings["problem"] or "Every GPU has a plugin") in text


@pytest.mark.parametrize(
    "arguments",
    ["--driver 55", "--driver 535.x", "--driver 340.108", "--arch hopper", "--torch-cuda 12", "--torch-cuda 550"],
)
def test_malformed_argument(doctor, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        doctor(arguments)
    assert "write it as" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("driver", "cuda"),
    [
        pytest.param("535.104.05", "12.2", id="linux"),
        pytest.param("551.23", "12.4", id="windows"),
        pytest.param(" 580 ", "13.0", id="release-alone"),
        pytest.param("470.256.02", "11.4", id="old"),
        pytest.param("128", "12.8", id="still-a-cuda-version"),
    ],
)
def test_driver_as_nvidia_smi_prints_it(site, capsys, driver, cuda):
    main(["doctor", "--json", "--torch-cuda", "12.8", "--arch", "sm_90", "--driver", driver])
    assert json.loads(capsys.readouterr().out)["driver"]["cuda"] == cuda


@pytest.mark.parametrize(
    ("installed", "arch", "ending"),
    [
        pytest.param(
            ["12.6", "12.8"], 120, "bnb-cu128 has native code for it: export BNB_CUDA_VERSION=cu128", id="both"
        ),
        pytest.param(["12.6"], 120, "./plugins/cu128 && export BNB_CUDA_VERSION=cu128", id="native-not-installed"),
        pytest.param(["12.6"], 200, "which is slow.", id="no-plugin-is-native"),
    ],
)
def test_ptx_is_pointed_out(doctor, install, installed, arch, ending):
    for toolkit in installed:
        install(toolkit)
    status, findings, text = doctor(f"--torch-cuda 12.6 --arch sm_{arch} --driver 12.8")
    assert (status, findings["selected"], findings["fix"]) == (0, "cu126", None)
    assert "compiles its PTX" in findings["note"]
    assert findings["note"].endswith(ending)
    assert findings["note"] in text
    assert doctor("--torch-cuda 12.6 --arch sm_90 --driver 12.8")[1]["note"] is None


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize(
    ("driver", "way_out"),
    [("535.104.05", "CUDA 12 with bnb-cu128"), ("470.82", "CUDA 11 with bnb-cu118"), ("440", None)],
)
def test_an_old_driver_can_stay_with_an_older_torch(doctor, install, installed, driver, way_out):
    if installed:
        install("13.0")
    status, _, text = doctor(f"--torch-cuda 13.0 --arch sm_75 --driver {driver}")
    assert status == 1
    assert "Update the NVIDIA driver" in text
    assert f"install a torch built for {way_out}" in text if way_out else "install a torch" not in text


@pytest.mark.parametrize("torch_cuda", [None, "12.8"])
def test_machine_without_a_gpu_is_healthy(doctor, mock_driver, monkeypatch, torch_cuda):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    mock_driver.refusals["cuInit"] = 100
    status, findings, text = doctor()
    assert (status, findings["selected"], findings["trial"]) == (0, None, "passed")
    assert "cuInit failed with status 100" in text


@pytest.mark.parametrize("pin", ["twelve", "126"])
def test_unmet_pin_fails_even_without_a_gpu(doctor, mock_driver, monkeypatch, pin):
    mock_driver.capabilities = []
    monkeypatch.setenv("BNB_CUDA_VERSION", pin)
    status, findings, text = doctor()
    assert status == 1
    assert findings["fix"] in text


def test_one_unserved_gpu_among_several_fails(doctor, install, mock_driver, monkeypatch):
    install("12.8")
    mock_driver.capabilities = [90, 61]
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(trial, "examine", lambda device: {"operations": [], "failure": None})
    status, findings, _ = doctor()
    assert [(gpu["arch"], gpu["selected"], gpu["trial"]) for gpu in findings["gpus"]] == [
        ("sm_90", "cu128", "passed"),
        ("sm_61", None, None),
    ]
    assert (status, findings["fix"]) == (1, "pip install --no-deps ./plugins/cu126")


def test_wrong_result_fails_the_trial(doctor, mock_driver, monkeypatch):
    mock_driver.capabilities = []
    monkeypatch.setattr(Backend, "dequantize_4bit", lambda self, weight, out: out.zero_())
    status, findings, text = doctor()
    assert (status, findings["trial"]) == (1, "failed")
    assert "the reference does not restore its input" in text


def test_a_wrong_kernel_is_named(doctor, mock_driver):
    class Broken(Backend):
        name, families = "broken", frozenset({"gathers", "idle"})

        def variants(self, used):
            self.used = used
            return {"": self}

        def gather_int8(self, rows, weight, out):
            self.used.add("gathers")
            super().gather_int8(rows, weight, out)
            out[-1, -1] += out.dtype is torch.float16

    mock_driver.capabilities = []
    with using(Broken(), "cpu"):
        status, findings, text = doctor()
    assert (status, findings["cpu"]["evidence"]["not_run"]) == (1, ["idle"])
    assert "embedding rows (float16) by gathers differs from the reference" in findings["problem"]
    assert "BNB_CORE_BACKEND=reference" in findings["problem"]
    assert text.count("FAILED") == text.count("1 of 3 FAILED") == 1


def test_bench_prints_a_table(doctor, mock_driver, monkeypatch):
    mock_driver.capabilities = []
    monkeypatch.setitem(bench.SHAPES, "cpu", [(64, 128)])
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    status, findings, text = doctor("--bench")
    rows = findings["cpu"]["bench"]["rows"]
    assert (status, [row["m"] for row in rows]) == (0, [1, 16, 64])
    assert all(row[each] > 0 for row in rows for each in ("dense", "nf4", "int8"))
    assert text.count("|     64x128 |") == 3
    with pytest.raises(SystemExit, match="2"):
        doctor("--bench --arch sm_90")


def test_a_gpu_of_another_maker_gets_the_trials(doctor, mock_driver, monkeypatch):
    mock_driver.capabilities = []
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: SimpleNamespace(name="Arc"))
    status, findings, text = doctor()  # but this torch cannot make a tensor there
    assert (status, [(gpu["name"], gpu["trial"]) for gpu in findings["other_gpus"]]) == (1, [("Arc", "failed")])
    assert "A trial on xpu:0 failed" in text


def test_broken_torch_is_diagnosed(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.6.0+cu124'\ncuda = '12.4'")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "bnb_core", "doctor"]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert "2.6.0+cu124, built for CUDA 12.4" in result.stdout
    assert "libcudnn.so.9 is missing" in result.stdout


@pytest.mark.parametrize(
    ("torch_cuda", "capabilities", "pin", "expected"),
    [
        pytest.param(None, [], "", ("cu128", "90"), id="cpu-torch"),
        pytest.param("13.0", [], "", ("cu130", "90"), id="no-gpu"),
        pytest.param("12.8", [86, 90, 86], "", ("cu128", "80 90a"), id="only-these-gpus"),
        pytest.param("12.8", [61], "", ("cu126", "60"), id="next-in-rank"),
        pytest.param("13.0", [90], "118", ("cu118", "90"), id="pinned"),
    ],
)
def test_plugin_that_make_installs(monkeypatch, torch_cuda, capabilities, pin, expected):
    monkeypatch.setenv("BNB_CUDA_VERSION", pin)
    assert fitting(torch_cuda, Driver((13, 0), tuple(Card("GPU", each) for each in capabilities))) == expected
