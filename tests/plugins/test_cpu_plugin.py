"""Choosing the CPU plugin's level, and what a user is told when the plugin is missing, stale or damaged."""

import ctypes
import json
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bnb_build import install
from bnb_core.__main__ import main
from bnb_core.backends import backend_on, selection
from bnb_core.plugins import Cause, PluginError, PluginWarning
from bnb_core.plugins.cpu import manifest
from bnb_core.plugins.cpu.selection import select
from bnb_core.plugins.cpu.table import ENUMS
from cpu_plugin import SELECTION, cpu_backend, write_cpu_plugin
from plugins.fakes import rewrite

CPU, LIBRARY, MANIFEST = torch.device("cpu"), manifest.library_file(sys.platform), manifest.MANIFEST_FILE


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch, site, mock_driver):
    mock_driver.capabilities = []
    monkeypatch.setattr(selection, "_chosen", {})
    for variable in "BNB_CORE_BACKEND", "BNB_CPU_LEVEL", "BNB_CUDA_ARCHS":
        monkeypatch.delenv(variable, raising=False)


def plugin_of(site, library):
    return write_cpu_plugin(site, {"__init__.py": b"", LIBRARY: library, MANIFEST: manifest.dumps(library).encode()})


@pytest.fixture
def real(site):
    cpu_backend()
    plugin_of(site, Path(SELECTION.library._name).read_bytes())


@pytest.fixture
def doctor(capsys):
    def run():
        status, findings = main(["doctor", "--json"]), json.loads(capsys.readouterr().out)
        assert main(["doctor"]) == status
        return status, findings["cpu"], capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        pytest.param(rewrite(LIBRARY, lambda data: data[:-1]), Cause.DAMAGED, "truncated", id="truncated"),
        pytest.param(lambda package: (package / LIBRARY).unlink(), Cause.DAMAGED, "cannot be read", id="missing"),
        pytest.param(lambda package: None, Cause.DAMAGED, "cannot load", id="another-platform"),
        pytest.param(rewrite(MANIFEST, lambda text: text[:20]), Cause.DAMAGED, "manifest", id="manifest-cut"),
        pytest.param(rewrite(MANIFEST, lambda text: b"[]"), Cause.DAMAGED, "manifest", id="manifest-a-list"),
        pytest.param(rewrite(MANIFEST, lambda _: b'{"core_version": "9"}'), Cause.STALE, "bnb-core 9", id="other-core"),
        pytest.param(
            rewrite(MANIFEST, lambda text: text.replace(b'"interface": "', b'"interface": "0')),
            Cause.STALE, "other sources", id="other-table",
        ),
        pytest.param(rewrite("__init__.py", lambda _: b"1 / 0"), Cause.CRASHED, "ZeroDivisionError", id="crashes"),
    ],
)  # fmt: skip
def test_a_broken_plugin_is_skipped_with_its_reason(site, doctor, monkeypatch, fault, cause, words):
    fault(plugin_of(site, b"no library at all"))
    status, found, text = doctor()
    assert (status, found["level"], found["cause"]) == (1, None, cause)
    assert found["fix"] == "pip install --no-deps --force-reinstall ./plugins/cpu"
    assert words in text
    assert found["fix"] in text
    monkeypatch.setenv("BNB_CORE_BACKEND", "cpu")
    with pytest.raises(PluginError, match=words):
        backend_on(CPU)
    monkeypatch.delenv("BNB_CORE_BACKEND")
    with pytest.warns(PluginWarning, match=f"{words}.*force-reinstall"):
        assert backend_on(CPU).name == "reference"


def test_without_the_plugin_only_the_doctor_or_a_pin_speaks(doctor, monkeypatch):
    monkeypatch.setenv("BNB_CORE_BACKEND", "cpu")
    with pytest.raises(PluginError, match=r"not installed.*plugins/cpu"):
        backend_on(CPU)
    monkeypatch.delenv("BNB_CORE_BACKEND")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backend_on(CPU).name == "reference"
    status, _, text = doctor()
    assert status == 0
    assert "pip install --no-deps ./plugins/cpu" in text


@pytest.mark.parametrize(
    ("features", "pin", "level", "cause"),
    [
        pytest.param(["avx2", "avx512", "amx"], "", "avx512", None, id="the-highest"),
        pytest.param(["avx2", "avx512"], " AVX2\r\n", "avx2", None, id="forced-lower"),
        pytest.param(["neon"], "", "neon", None, id="arm"),
        pytest.param([], "", None, Cause.NO_CODE, id="an-old-cpu"),
        pytest.param(["avx2"], "avx512", None, Cause.NOT_PINNED, id="forced-higher"),
        pytest.param(["avx2"], "fast", None, Cause.NOT_PINNED, id="unknown"),
    ],
)
def test_level(site, monkeypatch, features, pin, level, cause):
    plugin_of(site, b"")
    bits = sum(1 << ENUMS["FEATURE"].index(name) for name in features)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: SimpleNamespace(bnb_features=lambda: bits))
    monkeypatch.setenv("BNB_CPU_LEVEL", pin)
    assert (select().level, select().cause) == (level, cause)
    if cause is Cause.NO_CODE:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert backend_on(CPU).name == "reference"
    elif cause:
        with pytest.raises(PluginError, match=f"BNB_CPU_LEVEL='{pin}'.*has avx2"):
            backend_on(CPU)


@pytest.mark.parametrize("forced", [False, True])
def test_the_doctor_shows_the_level_that_runs(real, doctor, monkeypatch, forced):
    level = SELECTION.levels[0 if forced else -1]
    monkeypatch.setenv("BNB_CPU_LEVEL", level * forced)
    status, found, text = doctor()
    assert (status, found["level"], found["trial"], backend_on(CPU).level) == (0, level, "passed", level)
    assert f"{level} kernels" in text


def test_the_reference_can_be_pinned_beside_the_plugin(real, monkeypatch):
    monkeypatch.setenv("BNB_CORE_BACKEND", "reference")
    assert backend_on(CPU).name == "reference"


@pytest.mark.parametrize(("capabilities", "expected"), [([], ["cpu"]), ([90], ["cpu", "cu128"])])
def test_make_builds_a_cuda_plugin_only_for_a_gpu(mock_driver, monkeypatch, capabilities, expected):
    mock_driver.capabilities, built = capabilities, []
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("BNB_CUDA_ARCHS", "")
    monkeypatch.setattr(install, "_install", built.append)
    install.main()
    assert built == expected
