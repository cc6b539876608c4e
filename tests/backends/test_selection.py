"""Which backend serves a device, and what `BNB_CORE_BACKEND` changes."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from bnb_core.backends import Backend, backend_for, backend_on, open_backend, selection, triton, using
from bnb_core.backends.cuda.runtime import gpu
from bnb_core.plugins import PluginError, PluginWarning
from plugins.conftest import install as install
from plugins.conftest import mock_driver as mock_driver
from plugins.conftest import site as site

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch, site, mock_driver):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(selection, "_chosen", {})
    monkeypatch.setattr(gpu, "_gpus", {})
    monkeypatch.setattr(gpu, "_warned", set())
    monkeypatch.setattr(triton, "_warned", set())
    monkeypatch.delenv("BNB_CORE_BACKEND", raising=False)


@pytest.mark.parametrize(
    ("pin", "on_gpu"),
    [("", "cuda"), ("cuda", "cuda"), ("reference", "reference"), (" Reference\r\n", "reference")],
    ids=repr,
)
def test_a_pin_rules_the_devices_that_it_can_serve(install, monkeypatch, pin, on_gpu):
    install("12.8")
    monkeypatch.setenv("BNB_CORE_BACKEND", pin)
    assert (backend_on(CPU).name, backend_on(GPU).name) == ("reference", on_gpu)
    assert backend_on(GPU).plugin == ("cu128" if on_gpu == "cuda" else None)
    assert backend_for(SimpleNamespace(device=GPU)) is backend_on(GPU)


def test_a_gpu_without_a_plugin_gets_the_reference_with_paging():
    with pytest.warns(PluginWarning, match="No plugin is installed"):
        backend = backend_on(GPU)
    assert (backend.name, backend.can_page, backend_on(CPU).can_page) == ("reference", True, False)


def test_a_pin_never_falls_back(monkeypatch):
    monkeypatch.setenv("BNB_CORE_BACKEND", "cuda")
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(PluginError, match=r"BNB_CORE_BACKEND=cuda.*No plugin is installed.*pip install"):
                backend_on(GPU)
    assert backend_on(CPU).name == "reference"


def test_an_unknown_name_is_refused(monkeypatch):
    with pytest.raises(PluginError, match="no backend 'cuda' for cpu"):
        open_backend("cuda", CPU)
    monkeypatch.setenv("BNB_CORE_BACKEND", "fast")
    with pytest.raises(PluginError, match=r"'fast' names no backend.*reference"):
        backend_on(CPU)


def test_a_device_that_no_plugin_is_for_gets_the_reference_silently():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert type(backend_on(torch.device("mps", 0))) is Backend


def test_using_nests_and_ends_with_an_error_too():
    outer, inner = Backend(), Backend()
    with using(outer, "cpu"):
        with pytest.raises(AssertionError), using(inner, "cpu"):
            assert backend_on(CPU) is outer
        assert backend_on(CPU) is outer
    assert backend_on(CPU) not in (outer, inner)


def test_the_reference_has_no_state():
    assert vars(backend_on(CPU)) == {}
