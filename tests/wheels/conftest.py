import pytest


@pytest.fixture(autouse=True)
def _default_options(monkeypatch):
    for variable in "BNB_COMPRESS_MODE", "BNB_COMPRESSOR", "BNB_CUDA_ARCHS", "BNB_CUDA_VERSION":
        monkeypatch.delenv(variable, raising=False)
