"""The CPU plugin's real wheels, for every platform."""

import sys
import zipfile

import pytest
from packaging.utils import parse_wheel_filename

from bnb_build.cpu import plugin
from bnb_build.cpu.platforms import PLATFORMS
from bnb_build.errors import BuildError
from bnb_core.plugins.cpu import manifest
from bnb_core.plugins.cpu.table import KERNELS, LEVELS
from wheels.project import ROOT
from wheels.test_wheels import Environment, run

pytestmark = pytest.mark.wheels

SELECT = "from bnb_core.plugins.cpu.selection import select; print(select().cause, bool(select().levels))"
# What marks a library's format and machine, near its start.
MARKS = {
    "linux-x86_64": b"\x03\0\x3e\0",
    "linux-arm64": b"\x03\0\xb7\0",
    "windows-x86_64": b"PE\0\0\x64\x86",
    "windows-arm64": b"PE\0\0\x64\xaa",
    "macos-x86_64": b"\xcf\xfa\xed\xfe\x07\0\0\x01",
    "macos-arm64": b"\xcf\xfa\xed\xfe\x0c\0\0\x01",
}


@pytest.mark.parametrize("name", PLATFORMS)
def test_a_small_wheel_with_a_true_tag(name, tmp_path):
    build = sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, "plugins/cpu"
    run(*build, cwd=ROOT, BNB_CPU_PLATFORM=name)
    (wheel,), platform = tmp_path.glob("*.whl"), PLATFORMS[name]
    assert wheel.stat().st_size < 300_000
    assert {tag.platform for tag in parse_wheel_filename(wheel.name)[3]} == set(platform.tag.split("."))
    with zipfile.ZipFile(wheel) as archive:
        library = archive.read(f"bnb_cpu/{manifest.library_file(platform.system)}")
        manifest.check(archive.read(f"bnb_cpu/{manifest.MANIFEST_FILE}"), library)
    assert MARKS[name] in library[:256]
    assert all(
        f"bnb_{kernel}_{level}".encode() in library for kernel in KERNELS for level in LEVELS[platform.architecture]
    )
    assert not [needed for needed in (b"libc.so", b"KERNEL32", b"api-ms-win") if needed in library]


@pytest.mark.skipif(sys.platform == "win32", reason="the environment's Python lies elsewhere")
@pytest.mark.usefixtures("cpu_kernels")
def test_pip_alone_installs_it_from_sdists(tmp_path):
    for source in "core", "plugins/cpu":
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, source, cwd=ROOT)
    environment = Environment(tmp_path / "venv")
    environment.pip("install", "--no-deps", *tmp_path.glob("*.tar.gz"))
    assert run(environment.python, "-c", SELECT, cwd=tmp_path).stdout.split() == ["None", "True"]


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        ("linux-aarch64", "linux-arm64"),
        ("win-amd64", "windows-x86_64"),
        ("macosx-14.0-arm64", "macos-arm64"),
        ("macosx-10.9-universal2", "macos-x86_64"),
        ("win32", None),
        ("linux-ppc64le", None),
    ],
)
def test_the_platform_is_that_of_python(monkeypatch, python, expected):
    monkeypatch.delenv("BNB_CPU_PLATFORM", raising=False)
    monkeypatch.setattr(plugin.sysconfig, "get_platform", lambda: python)
    monkeypatch.setattr(plugin, "machine", lambda: "x86_64")
    if expected:
        assert plugin.chosen_platform() == PLATFORMS[expected]
    else:
        with pytest.raises(BuildError, match="no CPU kernels"):
            plugin.chosen_platform()
