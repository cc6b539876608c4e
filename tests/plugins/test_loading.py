"""From a tensor to a launch, against a mock driver."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from bnb_core.backends.cuda.runtime import gpu, launcher
from bnb_core.backends.cuda.runtime.gpu import gpu_for
from bnb_core.plugins import PluginError, PluginWarning
from bnb_core.plugins.cuda.driver import DriverError
from plugins.fakes import image_of
from plugins.mock_driver import Launch, MockDriver

KERNEL = "quantize_8bit_f32"
ARGUMENTS = {"codebook": 0x4000, "x": 0x1000, "codes": 0x2000, "absmax": 0x3000, "block_shift": 6, "n": 1 << 33}
STREAM = 0x7F00_0000_0000


def on(index):
    return SimpleNamespace(is_cuda=True, get_device=lambda: index)


@pytest.fixture(autouse=True)
def _torch_with_cuda(monkeypatch, site, mock_driver):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(gpu, "_gpus", {})
    monkeypatch.setattr(gpu, "_warned", set())
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    monkeypatch.setattr(launcher, "current_stream", lambda index: STREAM + index)


def launch(index=0):
    gpu_for(on(index)).kernel(KERNEL)((4, 3, 2), 512, 64, **ARGUMENTS)


def test_gpu_without_a_plugin_warns_once(mock_driver):
    mock_driver.capabilities = [90, 90]
    with pytest.warns(PluginWarning, match=r"No plugin is installed.*pip install .*cu128") as caught:
        assert [gpu_for(on(index)) for index in (0, 0, 1, 0)] == [None] * 4
    assert len(caught) == 1


def test_rocm_uses_the_reference_silently(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gpu_for(on(0)) is None


@pytest.mark.parametrize(("pin", "words"), [("twelve", "not a CUDA version"), ("126", "not installed")])
def test_unmet_pin_raises_every_time_and_spares_the_cpu(install, monkeypatch, pin, words):
    install("12.8")
    monkeypatch.setenv("BNB_CUDA_VERSION", pin)
    for _ in range(2):
        with pytest.raises(PluginError, match=words):
            gpu_for(on(0))
    assert gpu_for(torch.zeros(1)) is None


def test_each_gpu_gets_the_plugin_that_it_can_run(install, mock_driver):
    install("12.6")
    install("12.8")
    mock_driver.capabilities = [90, 61]
    found = [gpu_for(on(index)) for index in range(2)]
    assert [(each.plugin.name, each.has_dependent_launch) for each in found] == [("cu128", True), ("cu126", False)]


def test_family_loads_once_on_first_use(install, mock_driver):
    install("12.8")
    found = gpu_for(on(0))
    assert mock_driver.images == []
    with ThreadPoolExecutor(8) as pool:
        launchers = set(pool.map(found.kernel, [KERNEL, "quantize_4bit_f16"] * 8))
    assert len(launchers) == 2
    assert mock_driver.images == [image_of("quantize", "sm_90a")]


def test_launch_from_a_thread_without_a_context(install, mock_driver):
    install("12.8")
    launch()
    assert mock_driver.launches == [Launch(KERNEL, 1, (4, 3, 2, 512, 1, 1, 64), STREAM, False, ARGUMENTS)]
    assert mock_driver.contexts == [1]


@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.parametrize("late", ["", "x", "codes n", "block_shift", "n block_shift x", " ".join(ARGUMENTS)])
def test_a_bound_launch_takes_its_open_arguments_as_written(install, mock_driver, monkeypatch, late, dependent):
    install("12.8")
    kernel, values = gpu_for(on(0)).kernel(KERNEL), [ARGUMENTS[name] for name in late.split()]
    arguments = dict.fromkeys(late.split(), ...)
    arguments |= {name: value for name, value in ARGUMENTS.items() if name not in arguments}
    bound = kernel.bind((4, 3, 2), 512, 64, dependent, **arguments)
    monkeypatch.setattr(launcher, "current_stream", lambda index: 2 * STREAM)
    bound(*values)
    kernel.bind_open(512, 64, dependent, **arguments)((5, 6, 7), 3 * STREAM, *values)
    assert mock_driver.launches == [
        Launch(KERNEL, 1, (4, 3, 2, 512, 1, 1, 64), 2 * STREAM, dependent, ARGUMENTS),
        Launch(KERNEL, 1, (5, 6, 7, 512, 1, 1, 64), 3 * STREAM, dependent, ARGUMENTS),
    ]


@pytest.mark.parametrize("method", ["__call__", "bind"])
@pytest.mark.parametrize(("missing", "extra"), [(["n"], []), ([], ["count"]), (["n"], ["count"])])
def test_wrong_names_are_refused(install, mock_driver, method, missing, extra):
    install("12.8")
    arguments = {name: 1 for name in [*ARGUMENTS, *extra] if name not in missing}
    with pytest.raises(TypeError, match=re.escape(f"{KERNEL} lacks {missing} and has no place for {extra}")):
        getattr(gpu_for(on(0)).kernel(KERNEL), method)((1, 1, 1), 32, **arguments)
    assert mock_driver.launches == []


def test_launch_on_another_device_leaves_the_current_one(install, mock_driver):
    install("12.8")
    mock_driver.capabilities = [90, 90]
    launch(0)
    launch(1)
    assert [(each.context, each.stream) for each in mock_driver.launches] == [(1, STREAM), (2, STREAM + 1)]
    assert mock_driver.contexts == [1]


def test_launch_on_a_driver_without_launch_attributes(install, mock_driver, monkeypatch):
    install("12.8")
    launch()
    monkeypatch.delattr(MockDriver, "_cuLaunchKernelEx")
    gpu._gpus.clear()
    launch()
    assert mock_driver.launches[0] == mock_driver.launches[1]


def test_failed_launch_names_the_kernel(install, mock_driver):
    install("12.8")
    mock_driver.refusals["cuLaunchKernelEx"] = 701
    with pytest.raises(DriverError, match=f"Launching {KERNEL} failed with status 701"):
        launch()


@pytest.mark.parametrize(
    ("call", "status", "error", "fix"),
    [
        pytest.param("cuModuleLoadData", 200, PluginError, "reinstall the plugin: pip install", id="invalid-image"),
        pytest.param("cuModuleLoadData", 222, PluginError, "driver to one for CUDA 12.8", id="ptx-too-new"),
        pytest.param("cuModuleLoadData", 700, PluginError, "earlier CUDA error", id="broken-context"),
        pytest.param("cuModuleLoadData", 2, torch.cuda.OutOfMemoryError, "Free some", id="out-of-memory"),
        pytest.param("cuModuleGetFunction", 500, PluginError, "reinstall the plugin", id="no-such-kernel"),
    ],
)
def test_refused_module_gives_cause_and_fix_and_can_be_retried(install, mock_driver, call, status, error, fix):
    install("12.8")
    mock_driver.refusals[call] = status
    with pytest.raises(error, match=f"quantize kernels of bnb-cu128: {call} failed with status {status}.*{fix}"):
        launch()
    assert mock_driver.contexts == []
    mock_driver.refusals.clear()
    launch()
    assert len(mock_driver.launches) == 1


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernelEx"])
def test_torchs_cache_is_given_back_when_the_driver_runs_short(install, mock_driver, monkeypatch, call):
    install("12.8")
    mock_driver.refusals[call] = 2
    with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
        launch()
    monkeypatch.setattr(torch.cuda, "empty_cache", mock_driver.refusals.clear)
    launch()
    assert len(mock_driver.launches) == 1
