import os
from pathlib import Path

import pytest
import torch

from bnb_core.backends import Backend, using
from cpu_plugin import cpu_backend, without_slow_repeats
from older_card import pose_if_asked

# Plans that the developer has tuned must not change what is tested.
os.environ["BNB_CORE_TUNING"] = "off"
# `make test-clients` runs these, in an environment of their own.
collect_ignore = ["clients"]
# These import `fully_shard`, which is public from torch 2.6.
if torch.__version__ < "2.6":
    collect_ignore.append("distributed")
# The workers share the cores, and so do the processes that their tests start.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """No workers where there is a GPU, since some tests watch the free memory of the whole card."""
    return 0 if torch.cuda.is_available() else min(os.cpu_count(), 4)


def pytest_addoption(parser):
    parser.addoption("--all-cpu-kernels", action="store_true", help="run the slow tests of the CPU plugin too")
    parser.addoption("--whole-gpu", action="store_true", help="run the tests that take all of a GPU's memory too")


def pytest_configure():
    pose_if_asked()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-cpu-kernels"):
        items[:] = without_slow_repeats(items)


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("torch_since")) and torch.__version__ < mark.args[0]:
        pytest.skip(f"needs torch {mark.args[0]}")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("whole_gpu") and not item.config.getoption("--whole-gpu"):
        pytest.skip("takes all of the GPU's memory; pass --whole-gpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _reference_on_the_cpu():
    """It is the oracle, so the CPU plugin serves only the tests that ask for it, and the processes that tests start."""
    with using(Backend(), "cpu"):
        yield


@pytest.fixture
def cpu_kernels():
    """The CPU plugin serves this test."""
    with using(cpu_backend(), "cpu") as backend:
        yield backend


@pytest.fixture(scope="session")
def golden():
    """What bitsandbytes 0.50.2 computed and stored on an H100."""
    return torch.load(Path(__file__).parent / "data" / "cuda.pt", weights_only=True)


@pytest.fixture
def gpu():
    """The first GPU with its plugin, so that a GPU test cannot pass on the reference path."""
    from bnb_core.backends.cuda.runtime.gpu import gpu_for

    found = gpu_for(torch.empty(0, device="cuda"))
    assert found is not None, "no plugin serves this GPU; run: python -m bnb_core doctor"
    return found


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cpu_kernels", marks=pytest.mark.cpu_plugin),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Runs a test by the reference, by the CPU's kernels and by the GPU's."""
    if request.param != "cpu":
        request.getfixturevalue("gpu" if request.param == "cuda" else "cpu_kernels")
    return request.param.removesuffix("_kernels")
