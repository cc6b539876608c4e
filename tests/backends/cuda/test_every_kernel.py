"""A new kernel must not escape `make sanitize`, which only a machine with a GPU can run."""

import pytest
import torch

from backends.cuda.every_kernel import PARTS, missed_by


@pytest.mark.parametrize("capability", [90, 89, 75, 70])
def test_it_launches_the_whole_table(mocked, monkeypatch, capability):
    backend = mocked(capability)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    assert missed_by(PARTS, backend, "cpu") == []
