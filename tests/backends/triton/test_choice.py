"""When the Triton plugin serves a GPU, and what happens where it cannot."""

import json
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import bnb_triton
from backends.test_selection import _nothing_chosen as _nothing_chosen
from bnb_core import __version__
from bnb_core.__main__ import main
from bnb_core._torch.devices import default_kind
from bnb_core.backends import Backend, backend_on, pointers
from bnb_core.cli.doctor import trial
from bnb_core.cli.doctor.trials import Operands, trials
from bnb_core.plugins import PluginError, PluginWarning
from bnb_core.plugins.triton import GROUP
from plugins.conftest import install as install
from plugins.conftest import mock_driver as mock_driver
from plugins.conftest import site as site
from plugins.fakes import write_distribution
from triton_plugin import need_triton

CPU, GPU, XPU = torch.device("cpu"), torch.device("cuda", 0), torch.device("xpu", 0)
pytestmark = pytest.mark.filterwarnings("error::bnb_core.plugins.PluginWarning")


@pytest.fixture
def plugin(site):
    """Installs the plugin, and returns its metadata file."""
    write_distribution(site, "bnb-triton", entry_points=f"[{GROUP}]\ntriton = bnb_triton:open_backend\n".encode())
    (metadata,) = site.glob("bnb_triton-*/METADATA")
    metadata.write_text(metadata.read_text().replace("0.1.0", __version__))
    return metadata


@pytest.fixture
def working(plugin, monkeypatch):
    """Triton accepts any GPU."""
    need_triton()
    from bnb_triton.launcher import Launcher

    target = SimpleNamespace(backend="hip", arch="gfx942", warp_size=64)
    monkeypatch.setattr(Launcher, "on", lambda device: Launcher(device, target))


@pytest.fixture
def rocm(monkeypatch, mock_driver):
    mock_driver.capabilities = []
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "6.4")


def test_it_serves_amd_and_intel_but_no_cpu(working, rocm):
    assert [backend_on(device).name for device in (GPU, XPU, CPU)] == ["triton", "triton", "reference"]
    assert not backend_on(GPU).can_page


@pytest.mark.parametrize(("pin", "expected"), [("", "cuda"), ("triton", "triton"), ("reference", "reference")])
def test_a_cuda_plugin_comes_first(working, install, monkeypatch, pin, expected):
    install("12.8")
    monkeypatch.setenv("BNB_CORE_BACKEND", pin)
    assert (backend_on(GPU).name, backend_on(CPU).name) == (expected, "reference")


def test_it_stands_in_on_nvidia_with_the_warning_that_names_the_right_plugin(working):
    with pytest.warns(PluginWarning, match=r"uses the slower bnb-triton.*pip install .*cu128") as caught:
        backend = backend_on(GPU)
    assert (backend.name, backend.can_page, len(caught)) == ("triton", True, 1)


def test_an_intel_gpu_is_the_default_device_and_owns_raw_pointers(rocm, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (default_kind(), pointers._device_of(4096)) == ("cpu", CPU)
    for name in "is_available", "is_initialized", "current_device":
        monkeypatch.setattr(torch.xpu, name, lambda: 1)
    assert (default_kind(), pointers._device_of(4096)) == ("xpu", torch.device("xpu", 1))


def _without_a_driver(metadata, monkeypatch):
    need_triton()
    monkeypatch.setattr(torch.cuda, "device", lambda device: open("libamdhip64.so"))  # noqa: SIM115
    monkeypatch.setattr(torch.xpu, "device", torch.cuda.device)


FAULTS = {
    r"not installed. Run: pip install .*plugins/triton": lambda file, _: (file.parent / "entry_points.txt").unlink(),
    r"built for bnb-core 0.0.1, and .*--force-reinstall": lambda file, _: file.write_text(
        "Name: bnb-triton\nVersion: 0.0.1\n"
    ),
    r"importing it raised AttributeError": lambda _, patch: patch.delattr(bnb_triton, "open_backend"),
    r"importing Triton raised ModuleNotFoundError.*Install torch": lambda _, patch: patch.setitem(
        sys.modules, "triton", None
    ),
    r"needs Triton .* finds 3.0.0": lambda _, patch: patch.setitem(
        sys.modules, "triton", SimpleNamespace(__version__="3.0.0")
    ),
    r"cannot start its driver.*libamdhip64": _without_a_driver,
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_gives_one_warning_and_the_reference_or_with_a_pin_an_error(plugin, rocm, monkeypatch, words):
    FAULTS[words](plugin, monkeypatch)
    with pytest.warns(PluginWarning, match=f"reference path.*{words}") as caught:
        assert [type(backend_on(device)) for device in (GPU, torch.device("cuda", 1), XPU)] == [Backend] * 3
    assert len(caught) == 1
    monkeypatch.setenv("BNB_CORE_BACKEND", "triton")
    for _ in range(2):
        with pytest.raises(PluginError, match=f"BNB_CORE_BACKEND=triton.*{words}"):
            backend_on(torch.device("cuda", 2))


def test_the_reference_does_what_cannot_be_compiled():
    need_triton()
    from backends.triton.launchers import Broken
    from bnb_triton.backend import TritonBackend

    lenient, pinned = (TritonBackend(Broken(), each, Backend()) for each in (False, True))
    with_kernels = "quantize to 4 bits", "dequantize 4 bits", "blockwise 8 bits", "embedding rows", "4-bit product"
    with_kernels += "its transpose", "int8 product", "4-bit experts", "Adam's step", "Lion's step"
    some = map({each.operation: each for each in trials()}.__getitem__, with_kernels)
    operands = torch.ones(1, 128).half(), Operands(CPU).weight4(64, 128)
    assert "reference" not in str(lenient.route_matmul4(*operands))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in some:
            found, expected = (each.run(backend, Operands(CPU)) for backend in (lenient, Backend()))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            with pytest.raises(PluginError, match="out of registers"):
                each.run(pinned, Operands(CPU))
    assert ["out of registers" in str(each.message) for each in caught] == [True]
    assert "the reference runs" in str(lenient.route_matmul4(*operands))
    # The doctor must not be content with that.
    assert "out of registers" in trial.evidence(lenient, CPU)["failure"]


@pytest.fixture
def doctor(rocm, monkeypatch, capsys):
    """Runs it on an MI300X, whose trials only say which backend they were given."""
    card = SimpleNamespace(name="AMD Instinct MI300X", gcnArchName="gfx942:xnack-")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    passed = {"operations": [], "not_run": [], "failure": None}
    monkeypatch.setattr(trial, "examine", lambda device: passed | {"backend": backend_on(torch.device(device)).name})

    def run():
        status, findings = main(["doctor", "--json"]), json.loads(capsys.readouterr().out)
        assert main(["doctor"]) == status
        return status, findings["other_gpus"], capsys.readouterr().out

    return run


def test_the_doctor_tries_the_kernels_on_rocm(working, doctor):
    status, (gpu,), text = doctor()
    assert (status, gpu["triton"]["usable"], gpu["evidence"]["backend"]) == (0, True, "triton")
    assert all(each in text for each in ("built for ROCm 6.4", "MI300X, gfx942", "compiles for hip gfx942"))


def test_the_doctor_names_the_missing_plugin_on_rocm(doctor, monkeypatch):
    status, (gpu,), text = doctor()
    assert (status, gpu["triton"]["cause"], gpu["evidence"]["backend"]) == (1, "absent", "reference")
    assert "pip install --no-deps ./plugins/triton" in text
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "built for ROCm 6.4, but finds no GPU" in doctor()[2]


@pytest.mark.parametrize(("pin", "status"), [("", 1), ("triton", 0)])
def test_the_doctor_tries_the_kernels_where_they_would_serve_nvidia(
    working, doctor, mock_driver, monkeypatch, pin, status
):
    mock_driver.capabilities = [90]
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setenv("BNB_CORE_BACKEND", pin)
    found, _, text = doctor()
    assert (found, "triton  selected" in text, "plugins/cu128" in text) == (status, True, not pin)
