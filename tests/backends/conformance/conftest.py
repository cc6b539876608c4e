"""Every test here runs on every backend that is present, through the public functions."""

import pytest
import torch

from bnb_core.backends import open_backend, using
from cpu_plugin import LEVELS, cpu_backend
from triton_plugin import INTERPRETED, triton_backend

SERVED = [
    pytest.param(("reference", "cpu"), id="reference"),
    *(pytest.param((level, "cpu"), id=level, marks=pytest.mark.cpu_plugin) for level in LEVELS),
    pytest.param(("reference", "cuda"), id="reference-on-gpu", marks=pytest.mark.gpu),
    pytest.param(("cuda", "cuda"), id="cuda", marks=pytest.mark.gpu),
    pytest.param(("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
]
if INTERPRETED:
    SERVED = [pytest.param(("triton", "cpu"), id="interpreted")]


@pytest.fixture(params=SERVED)
def served(request):
    return request.param


@pytest.fixture
def backend(served):
    name, device = served
    where = torch.empty(0, device=device).device
    if name == "triton":
        opened = triton_backend(where)
    else:
        opened = cpu_backend(name) if name in LEVELS else open_backend(name, where)
    with using(opened, device) as backend:
        assert getattr(backend, "level", backend.name) == name
        yield backend


@pytest.fixture
def device(served, backend):
    return served[1]
