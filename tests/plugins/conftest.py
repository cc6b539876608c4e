import functools
import sys

import importlib_metadata
import pytest

from bnb_core.plugins import discover
from bnb_core.plugins.cuda import driver
from plugins.fakes import write_distribution, write_plugin
from plugins.mock_driver import MockDriver


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty site-packages, which is all that discovery sees. The core in it has no recorded origin."""
    folder = tmp_path / "site"
    folder.mkdir()
    write_distribution(folder, "bnb-core")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(
        importlib_metadata, "distributions", functools.partial(importlib_metadata.distributions, path=[str(folder)])
    )
    monkeypatch.delenv("BNB_CUDA_VERSION", raising=False)
    monkeypatch.setenv("BNB_BUILD_CACHE", str(tmp_path.parent / "cache"))
    discover.cache_clear()
    yield folder
    discover.cache_clear()
    for name in [name for name in sys.modules if name.startswith(("mock_cu", "mock_cpu"))]:
        del sys.modules[name]


@pytest.fixture
def install(site):
    return functools.partial(write_plugin, site)


@pytest.fixture
def mock_driver(monkeypatch):
    mock = MockDriver()
    monkeypatch.setattr(driver, "library", lambda: mock)
    return mock
