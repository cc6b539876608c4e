"""The Triton plugin's real wheel."""

import os
import sys
import zipfile
from email import message_from_bytes

import pytest

from bnb_core import __version__
from wheels.project import ROOT
from wheels.test_wheels import run

pytestmark = pytest.mark.wheels

LOAD = """
import inspect, sys, bnb_core.plugins.triton as plugin
print(inspect.getfile(plugin.load()), "triton" in sys.modules)
"""


def test_built_from_its_sdist_it_is_pure_python_and_needs_only_the_core(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, "plugins/triton", cwd=ROOT)
    with zipfile.ZipFile(tmp_path / f"bnb_triton-{__version__}-py3-none-any.whl") as archive:
        metadata = message_from_bytes(archive.read(f"bnb_triton-{__version__}.dist-info/METADATA"))
        archive.extractall(site := tmp_path / "site")
    assert metadata.get_all("Requires-Dist") == [f"bnb-core=={__version__}"]
    found = run(sys.executable, "-c", LOAD, cwd=tmp_path, PYTHONPATH=os.pathsep.join([str(site), *sys.path]))
    assert found.stdout.split() == [str(site / "bnb_triton" / "__init__.py"), "False"]
