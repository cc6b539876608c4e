import pytest
import torch

from backends.cuda.products import ROUTES, routed
from bnb_core.backends import open_backend
from bnb_core.backends.cuda.backend import CudaBackend
from bnb_core.backends.cuda.runtime import launcher
from bnb_core.backends.cuda.runtime.gpu import Gpu
from bnb_core.plugins import select
from bnb_core.plugins.cuda import driver
from plugins.conftest import install as install
from plugins.conftest import mock_driver as mock_driver
from plugins.conftest import site as site


@pytest.fixture
def backend(gpu):
    return open_backend("cuda", torch.device("cuda", gpu.index))


@pytest.fixture(params=ROUTES)
def route(backend, request):
    return routed(backend, request.param)


@pytest.fixture
def mocked(install, mock_driver, monkeypatch):
    """Makes the backend of a GPU that the mock driver plays. It takes CPU tensors, and computes nothing."""
    install("12.8", mode="none")
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    monkeypatch.setattr(launcher, "current_stream", lambda index: 0)
    monkeypatch.setattr(launcher, "empty_on_gpu", torch._C._dynamo.guards._empty_strided_cpu)

    def make(capability=90):
        mock_driver.capabilities = [capability]
        return CudaBackend(Gpu(0, driver.Device(0), capability, select("12.8", capability, (12, 8)).plugin))

    return make
