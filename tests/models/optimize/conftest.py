import pytest
import torch

pytest.importorskip("peft")


@pytest.fixture
def compiler(device):
    """Inductor takes long on a CPU, where the example and the docs try it."""
    return "inductor" if device == "cuda" else "aot_eager"


@pytest.fixture(autouse=True)
def _exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
