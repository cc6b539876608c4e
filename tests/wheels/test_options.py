import os
import sys

import pytest

from bnb_build import toolkit
from bnb_build.compiler import workers_for
from bnb_build.errors import BuildError
from bnb_build.options import Options
from bnb_build.packing import pack
from bnb_core.plugins.cuda.advice import OFFERED
from wheels.project import PLUGINS, hook_config


@pytest.fixture
def options(monkeypatch):
    def read(plugin, environment="", **config):
        for setting in filter(None, environment.split("|")):
            monkeypatch.setenv(*setting.split("="))
        return Options.read(hook_config(plugin) | {key.replace("_", "-"): value for key, value in config.items()})

    return read


@pytest.mark.parametrize("plugin", PLUGINS)
def test_defaults_are_what_the_core_advises(options, plugin):
    read = options(plugin)
    assert (read.compressor, read.compress_mode) == ("host", "size")
    assert read.support == OFFERED[read.support.toolkit]


@pytest.mark.parametrize(("platform", "jobs", "workers"), [("win32", 90, 61), ("linux", 90, 90), ("win32", 3, 3)])
def test_the_pool_is_no_larger_than_python_allows(monkeypatch, platform, jobs, workers):
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda process: range(128), raising=False)
        patch.setattr(sys, "platform", platform)
        found = workers_for(jobs)
    assert found == workers


def test_environment_supersedes_pyproject(options):
    assert options("cu128", compress_mode="speed").compress_mode == "speed"
    assert options("cu128", "BNB_COMPRESS_MODE= ", compress_mode="speed").compress_mode == "speed"
    assert options("cu128", "BNB_COMPRESS_MODE= None", compress_mode="speed").compress_mode == "none"


@pytest.mark.parametrize("archs", ["80 90a", "90,80", "8.0;9.0", " sm_80, SM_90A 80"])
def test_spellings_of_a_subset(options, archs):
    assert options("cu128", f"BNB_CUDA_ARCHS={archs}").support.archs == ("80", "90a")


@pytest.mark.parametrize(
    ("plugin", "compressor", "mode", "lowest"),
    [
        ("cu118", "host", "size", (450, "11.0")),
        ("cu128", "host", "size", (525, "12.0")),
        ("cu128", "toolkit", "none", (525, "12.0")),
        ("cu128", "toolkit", "speed", (525, "12.0")),
        ("cu128", "toolkit", "balance", (550, "12.4")),
        ("cu128", "toolkit", "size", (550, "12.4")),
        ("cu130", "toolkit", "size", (580, "13.0")),
    ],
)
def test_lowest_driver(options, plugin, compressor, mode, lowest):
    support = options(plugin, f"BNB_COMPRESSOR={compressor}|BNB_COMPRESS_MODE={mode}").support
    assert (support.lowest_driver, support.lowest_driver_cuda) == lowest


@pytest.mark.parametrize(
    ("plugin", "environment", "config", "words"),
    [
        pytest.param("cu118", "BNB_COMPRESSOR=toolkit", {}, "CUDA 11.8 has no compress-mode", id="no-nvfatbin"),
        pytest.param("cu126", "", {"compressor": "toolkit"}, "CUDA 12.6 has no compress-mode", id="old-nvfatbin"),
        pytest.param("cu128", "BNB_COMPRESS_MODE=max", {}, "one of: none, speed, balance, size", id="mode"),
        pytest.param("cu128", "BNB_COMPRESSOR=zstd", {}, "one of: host, toolkit", id="compressor"),
        pytest.param("cu130", "BNB_CUDA_ARCHS=70", {}, "subset of: 75 80", id="arch"),
        pytest.param("cu130", "", {"archs": []}, "archs is empty", id="no-archs"),
        pytest.param("cu130", "", {"compression": "size"}, "Unknown build option 'compression'", id="misspelt"),
    ],
)
def test_refused_options(options, plugin, environment, config, words):
    with pytest.raises(BuildError, match=words):
        options(plugin, environment, **config)


def test_python_without_lzma(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "lzma", None)
    with pytest.raises(BuildError, match=r"lzma module.*BNB_COMPRESS_MODE=speed"):
        pack({}, options("cu128"))


def test_compiler_of_another_toolkit_is_refused():
    with pytest.raises(BuildError, match=r"nvfatbin 12\.5 is not installed"):
        toolkit.find("nvfatbin", "12.5")
