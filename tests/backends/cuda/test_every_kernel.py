"""A new kernel must not escape `make sanitize`, which only a machine with a GPU can run."""

import pytest
import torch

from backends.cuda.every_kernel import PARTS, missed_by
from bnb_core.backends.cuda.runtime import launcher
from bnb_core.backends.cuda.runtime.gpu import Gpu
from bnb_core.ops import optim
from bnb_core.plugins import select
from bnb_core.plugins.cuda import driver


@pytest.mark.parametrize(("capability", "shared_kib"), [(90, 227), (89, 99), (75, 64)])
def test_it_launches_the_whole_table(install, mock_driver, monkeypatch, capability, shared_kib):
    install("12.8")
    gpu = Gpu(0, driver.Device(0), capability, select("12.8", capability, (12, 8)).plugin)
    gpu.shared_per_block, gpu.shared_per_multiprocessor = shared_kib << 10, (shared_kib + 1) << 10
    monkeypatch.setattr(mock_driver, "_cuTensorMapEncodeTiled", lambda *args: 0, raising=False)
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    monkeypatch.setattr(launcher, "current_stream", lambda index: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(optim, "gpu_for", lambda tensor: gpu)
    assert missed_by(PARTS, gpu, "cpu") == []
