"""The meta-package's wheel, in an environment that has the real bitsandbytes."""

import sys
import sysconfig
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from bnb_core import __version__
from integration.upstream import REQUIREMENT, TESTS, VERSION, run

pytestmark = [pytest.mark.wheels, pytest.mark.skipif(sys.platform != "linux", reason="installs upstream's wheel")]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, far from the checkout."""
    folder = tmp_path_factory.mktemp("dist")
    run("-m", "build", "--no-isolation", "--outdir", folder, TESTS.parent / "meta")
    return folder / f"bitsandbytes-{VERSION}+bnbcore.{__version__}-py3-none-any.whl"


def test_pins_the_core_and_offers_every_plugin(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = message_from_bytes(archive.read(next(name for name in names if name.endswith("/METADATA"))))
    plugins = sorted(path.parent.name for path in TESTS.parent.glob("plugins/*/pyproject.toml"))
    assert metadata.get_all("Provides-Extra") == sorted([*plugins, "cuda"])
    needs = {name: f"bnb-{name}" for name in plugins} | {"cuda": "bnb-core[cuda]"}
    extras = [f"{needs[name]}=={__version__}; extra == '{name}'" for name in sorted(needs)]
    assert metadata.get_all("Requires-Dist") == [f"bnb-core=={__version__}", *extras]
    assert "independent implementation" in metadata.get_payload()
    assert all(name.startswith("bitsandbytes") for name in names)


def test_over_upstream_and_back(wheel, tmp_path):
    run("-m", "venv", "--without-pip", tmp_path)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))

    def pip(*arguments):
        run("-m", "pip", "--python", tmp_path / "bin" / "python", *arguments, PYTHONPATH="")
        return {path.relative_to(site) for path in site.rglob("*")}

    def imported():
        where, version = run("-c", "import bitsandbytes as b; print(b.__file__, b.__version__)", path=[site]).split()
        assert Path(where).is_relative_to(site)
        return version

    ours = pip("install", "--no-deps", wheel)
    assert pip("uninstall", "--yes", "bitsandbytes") == set()
    theirs = pip("install", "--no-deps", REQUIREMENT)
    assert imported() == VERSION
    assert pip("install", "--no-deps", wheel) == ours
    assert imported() == f"{VERSION}+bnbcore.{__version__}"
    assert pip("install", "--no-deps", REQUIREMENT) == theirs
