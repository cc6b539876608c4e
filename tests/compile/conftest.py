import pytest
import torch


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()
