"""What unified memory says where it cannot page, against the mock driver."""

import pytest
import torch

from bnb_core.backends.cuda.runtime import paging
from bnb_core.plugins.cuda import driver
from plugins.mock_driver import MockDriver


@pytest.mark.parametrize(("status", "error"), [(2, torch.cuda.OutOfMemoryError), (801, driver.DriverError)])
@pytest.mark.parametrize("pages", [True, False])
def test_a_system_that_cannot_page_warns_and_runs_out_as_torch_does(
    pages, status, error, mock_driver, monkeypatch, recwarn
):
    monkeypatch.setattr(MockDriver, "_cuMemAllocManaged", lambda *arguments: status, raising=False)
    monkeypatch.setattr(device := driver.Device(0), "attribute", {89: pages}.get)
    with pytest.raises(error, match="CUDA out of memory" if status == 2 else "status 801"):
        paging._Allocation(100, device)
    assert ["saves no GPU memory" in str(each.message) for each in recwarn] == ([] if pages else [True])
