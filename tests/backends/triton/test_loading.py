"""A driver that is short of memory as it loads a kernel. Mocks play Triton's compiler and the driver."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from backends.test_selection import _nothing_chosen as _nothing_chosen
from backends.triton.test_choice import GPU, XPU
from backends.triton.test_choice import mock_driver as mock_driver
from backends.triton.test_choice import plugin as plugin
from backends.triton.test_choice import rocm as rocm
from backends.triton.test_choice import site as site
from bnb_core.backends import backend_on
from bnb_core.backends.triton import attempt
from bnb_core.formats.scales import Scales
from bnb_core.plugins import PluginWarning
from bnb_core.plugins.errors import Unusable
from triton_plugin import need_triton

pytestmark = pytest.mark.filterwarnings("error::bnb_core.plugins.PluginWarning")
FULL = "Triton Error [HIP]:  Code: 2, Messsage: out of memory"


@pytest.fixture
def driver(plugin, rocm, monkeypatch):
    """Each load raises the next of `refusals`, while there is one. `events` has all that it was asked for."""
    need_triton()
    state = SimpleNamespace(refusals=[], events=[], is_capturing=False)

    class Compiled:
        is_loaded = False

        def __getitem__(self, grid):
            if not self.is_loaded:
                state.events.append("load")
                if state.refusals:
                    raise RuntimeError(state.refusals.pop(0))
                self.is_loaded = True
            return lambda *arguments, stream: state.events.append("launch")

    target = SimpleNamespace(backend="hip", arch="gfx942", warp_size=64)
    active = SimpleNamespace(get_current_target=lambda: target, get_current_stream=lambda index: 0)
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=active))
    monkeypatch.setattr("triton.compile", lambda *arguments: Compiled())
    functions = {
        "device": nullcontext,
        "current_device": lambda: 0,
        "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=1, gpu_subslice_count=1),
        "empty_cache": lambda: state.events.append("empty_cache"),
        "is_current_stream_capturing": lambda: state.is_capturing,
    }
    for api in torch.cuda, torch.xpu:
        for name, function in functions.items():
            monkeypatch.setattr(api, name, function, raising=False)
    return state


def opened(driver, device, *refusals):
    """An operation of one kernel, which has not been loaded."""
    backend = backend_on(device)
    driver.events, driver.refusals = [], list(refusals)
    codes, scales = torch.zeros(32, dtype=torch.uint8), Scales(32, torch.ones(1))
    return lambda: backend.dequantize_8bit(codes, scales, torch.ones(256), torch.empty(32))


@pytest.mark.parametrize(
    ("device", "words"),
    [
        (GPU, FULL),
        (GPU, "Triton Error [CUDA]: out of memory"),
        (XPU, "Triton Error [ZE]: 0x70000003"),
        (XPU, "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
    ],
)
def test_torch_gives_its_cache_back(driver, device, words):
    opened(driver, device, words)()
    assert driver.events == ["load", "empty_cache", "load", "launch"]


@pytest.mark.parametrize(("is_capturing", "events"), [(False, ["load", "empty_cache", "load"]), (True, ["load"])])
def test_a_lack_of_memory_is_raised_and_not_remembered(driver, is_capturing, events):
    run, driver.is_capturing = opened(driver, GPU, *[FULL] * events.count("load")), is_capturing
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"^HIP out of memory.*'dequantize'"):
        run()
    assert driver.events == events
    run()
    assert driver.events == [*events, "load", "launch"]


def test_any_other_refusal_is_remembered(driver):
    run = opened(driver, GPU, "out of resource: shared memory, Required: 99000, Hardware limit: 65536")
    with pytest.warns(PluginWarning, match="out of resource"):
        run()
    run()
    assert driver.events == ["load"]


def test_a_full_gpu_is_not_left_to_the_reference(driver):
    driver.refusals = [FULL] * 4
    with pytest.raises(Unusable, match="out of memory"):  # which the doctor reports
        attempt(GPU, True)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        backend_on(GPU)
    assert backend_on(GPU).name == "triton"
