import dataclasses
import shutil

import pytest

from bnb_build import cache, sources
from bnb_build.compiler import cache_path
from bnb_build.toolkit import Component
from bnb_core.plugins.cuda.support import Target
from bnb_core.plugins.cuda.table import FAMILIES


@pytest.fixture(autouse=True)
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("BNB_BUILD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "KERNELS_FOLDER", shutil.copytree(sources.KERNELS_FOLDER, tmp_path / "kernels"))
    return sources.KERNELS_FOLDER


def key(family=FAMILIES["quantize"], arch="80", version="12.8.93"):
    (unit,) = sources.units([family], [Target(arch)])
    return cache_path(Component(None, version), unit).name.partition("-")[0]


@pytest.mark.parametrize(
    ("edited", "recompiles"),
    [
        pytest.param("codec/quantize.cu", True, id="own-source"),
        pytest.param("common/types.cuh", True, id="included-header"),
        pytest.param("codec/dequantize.cu", False, id="other-family"),
    ],
)
def test_key_follows_the_files_that_a_unit_includes(kernels, edited, recompiles):
    before = key()
    (kernels / edited).write_text((kernels / edited).read_text() + "// edited\n")
    assert (key() != before) == recompiles


def test_key_follows_flags_compiler_and_table():
    fewer = dataclasses.replace(FAMILIES["quantize"], kernels=FAMILIES["quantize"].kernels[1:])
    assert len({key(), key(arch="89"), key(version="12.8.61"), key(fewer)}) == 4


def test_damaged_entry_is_a_miss():
    path = cache.path_for("entry", "input")
    cache.write(path, b"result")
    assert cache.read(path) == b"result"
    path.write_bytes(b"res")
    assert cache.read(path) is None


def test_unwritable_cache_only_misses(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    path = cache.path_for("entry", "input")
    cache.write(path, b"result")
    assert cache.read(path) is None
