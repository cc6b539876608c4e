"""Real wheels, compiled by each plugin's own toolkit and installed outside the checkout.

Every build here is for the same architectures, so the build cache compiles each unit once.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import urlparse

import pytest

from bnb_build.options import COMPRESS_MODES, Options
from bnb_build.packing import pack
from bnb_core import __version__
from bnb_core.plugins.cuda.library import LIBRARY_FILE, unpack
from bnb_core.plugins.cuda.manifest import MANIFEST_FILE, Manifest
from bnb_core.plugins.cuda.support import Target, targets_of
from bnb_core.plugins.cuda.table import FAMILIES
from wheels.project import PLUGINS, ROOT, hook_config

pytestmark = [pytest.mark.wheels, pytest.mark.skipif(sys.platform != "linux", reason="needs make and NVRTC")]

# The settings of the shell that started the tests must not reach the builds.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name == "BNB_BUILD_CACHE" or not name.startswith(("BNB_", "PYTHONPATH", "MAKE"))
}


def run(*command, cwd, status=0, **variables):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def archs_of(plugin):
    offered = hook_config(plugin)["archs"]
    return f"{offered[0]} 90 {offered[-1]}"


def wheel_of(folder, name):
    return folder / f"bnb_{name}-{__version__}-py3-none-any.whl"


def read(wheel, plugin):
    """A wheel's manifest, and its images by family and target."""
    with zipfile.ZipFile(wheel) as archive:
        library = archive.read(f"bnb_{plugin}/{LIBRARY_FILE}")
        manifest = Manifest.loads(archive.read(f"bnb_{plugin}/{MANIFEST_FILE}"), library)
    return manifest, {
        (family, target): unpack(library, manifest.codec, image)
        for target in targets_of(manifest.support.archs)
        for family, image in manifest.images[str(target)].items()
    }


class Environment:
    """A virtual environment without torch, far from the checkout."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "bin" / "python"
        run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
        self.pip("install", "importlib-metadata", "packaging", "tomli; python_version < '3.11'")

    def pip(self, *arguments, **variables):
        return run(sys.executable, "-m", "pip", "--python", self.python, *arguments, cwd=self.folder, **variables)

    @property
    def site(self):
        return next(self.folder.glob("lib/*/site-packages"))

    def pretend_installed(self, name, version):
        (info := self.site / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")

    def doctor(self, torch_cuda, status=0, driver="13.0"):
        machine = "--torch-cuda", torch_cuda, "--arch", "sm_90", "--driver", driver
        result = run(self.python, "-m", "bnb_core", "doctor", "--json", *machine, cwd=self.folder, status=status)
        return json.loads(result.stdout)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return "make", f"PYTHON={sys.executable}", f"VENV={tmp_path_factory.mktemp('venv')}"


@pytest.fixture(scope="module")
def dist(make, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(*make, f"DIST={folder}", "wheel-core", cwd=ROOT)
    for plugin in PLUGINS:
        run(*make, f"DIST={folder}", f"wheel-{plugin}", cwd=ROOT, BNB_CUDA_ARCHS=archs_of(plugin))
    return folder


@pytest.fixture(scope="module")
def index(make, dist, tmp_path_factory):
    """Its address, after the folder has been moved."""
    folder = shutil.copytree(dist, tmp_path_factory.mktemp("index") / "dist")
    for source, *only in ["meta"], ["core", "--sdist"], ["plugins/cu128", "--sdist"]:
        options = "--no-isolation", "--skip-dependency-check", *only, "--outdir", folder
        run(sys.executable, "-m", "build", *options, source, cwd=ROOT)
    run(*make, f"DIST={folder}", "index", cwd=ROOT)
    return (folder.rename(folder.with_name("moved")) / "index" / "simple").as_uri()


@pytest.mark.parametrize("plugin", PLUGINS)
def test_plugin_holds_every_kernel_from_its_own_toolkit(dist, plugin):
    manifest, images = read(wheel_of(dist, plugin), plugin)
    targets = targets_of(manifest.support.archs)
    assert {target.number for target in targets} == {Target(arch).number for arch in archs_of(plugin).split()}
    assert images.keys() == {
        (name, target) for name, family in FAMILIES.items() for target in targets if family.builds_for(target.arch)
    }
    for (family, target), image in images.items():
        if target.is_ptx:
            assert f"release {hook_config(plugin)['toolkit']},".encode() in image
            assert image.endswith(b"\0")
            found = re.findall(rb"\.entry (\w+)", image)
        else:
            assert image.startswith(b"\x7fELF")
            # The ELF flags give the architecture in their lowest byte, or in the next from ABI version 8.
            assert image[48 + (image[8] >= 8)] == target.number
            found = re.findall(rb"\0\.text\.(\w+)", image)
        assert {name.decode() for name in found} == {kernel.name for kernel in FAMILIES[family].kernels}


def test_wheels_share_no_file_and_pin_the_core(dist):
    names = []
    for name in "core", *PLUGINS:
        with zipfile.ZipFile(wheel_of(dist, name)) as archive:
            names += archive.namelist()
            metadata = archive.read(f"bnb_{name}-{__version__}.dist-info/METADATA").decode()
            assert any(path.endswith("/LICENSE") for path in archive.namelist())
        assert name == "core" or re.findall("Requires-Dist: (.*)", metadata) == [f"bnb-core=={__version__}"]
    assert len(names) == len(set(names))


def test_install_from_dist_and_remove_one(dist, environment):
    names = [f"bnb-{name}" for name in ("core", *PLUGINS)]
    environment.pip("install", "--no-deps", "--no-index", "--find-links", dist, *names)
    toolkits = {plugin: hook_config(plugin)["toolkit"] for plugin in PLUGINS}
    assert {environment.doctor(toolkit)["selected"]: toolkit for toolkit in toolkits.values()} == toolkits

    environment.pip("uninstall", "--yes", "bnb-cu128")
    assert environment.doctor(toolkits.pop("cu128"))["selected"] == "cu126"
    assert {environment.doctor(toolkit)["selected"]: toolkit for toolkit in toolkits.values()} == toolkits


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("bnb-core bnb-cu128", ["cu128"]),
        ("bnb-core[cuda]", PLUGINS),
        ("bitsandbytes[cuda]", PLUGINS),
    ],
    ids=["one", "core-cuda", "meta-cuda"],
)
def test_install_by_name_from_the_index(index, environment, installer, names, expected):
    for name, version in ("torch", "2.8.0"), ("numpy", "2.0.0"), ("tqdm", "4.67.0"):
        environment.pretend_installed(name, version)
    arguments = "install", "--index-url", index, *names.split()
    if installer == "pip":
        environment.pip("--isolated", *arguments, PIP_CONFIG_FILE=os.devnull)
    else:
        uv = sys.executable, "-m", "uv", "--no-config", "--offline", "--no-cache", "pip"
        run(*uv, *arguments, "--python", environment.python, cwd=environment.folder)
    assert sorted(path.name for path in environment.site.glob("bnb_cu???")) == [f"bnb_{name}" for name in expected]
    assert (environment.site / "bitsandbytes").is_dir() == names.startswith("bitsandbytes")
    assert environment.doctor("12.8")["selected"] == "cu128"


def test_the_index_offers_the_sdists_and_they_keep_the_extras(index, tmp_path):
    page = Path(urlparse(index).path, "bnb-core", "index.html")
    (link,) = re.findall(r'href="(.*\.tar\.gz)"', page.read_text())
    shutil.unpack_archive(page.parent / link, tmp_path)
    (source,) = tmp_path.iterdir()
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", tmp_path, source, cwd=tmp_path)
    with zipfile.ZipFile(wheel_of(tmp_path, "core")) as archive:
        metadata = archive.read(f"bnb_core-{__version__}.dist-info/METADATA").decode()
    assert re.findall(r"bnb-(\w+)==(.*); extra == 'cuda'", metadata) == [(name, __version__) for name in PLUGINS]
    assert "extra == 'hf'" in metadata


def test_an_index_of_nothing_is_refused(make, tmp_path):
    assert "Run: make wheels sdists" in run(*make, f"DIST={tmp_path}", "index", cwd=ROOT, status=2).stdout


def test_the_doctors_fix_works(dist, environment):
    environment.pip("install", "--no-deps", wheel_of(dist, "core"))
    for _ in "missing", "truncated":
        environment.pip(*environment.doctor("13.0", status=1)["fix"].split()[1:])
        assert environment.doctor("13.0")["selected"] == "cu130"
        next(environment.folder.glob(f"lib/*/site-packages/bnb_cu130/{LIBRARY_FILE}")).write_bytes(b"")


def test_the_documented_upgrade_by_uv_replaces_upstream_or_fails(dist, environment, clone):
    (line,) = re.findall(r"^pip install dist/.*", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE)
    shutil.copytree(dist, clone / "dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", clone / "dist", "meta", cwd=ROOT)
    upgrade = f"{sys.executable} -m uv {line} --no-index --python {environment.python}"
    for name, version in ("bitsandbytes", "0.50.2"), ("torch", "2.8.0"), ("numpy", "2.0.0"):
        environment.pretend_installed(name, version)
    assert "tqdm" in run("sh", "-c", upgrade, cwd=clone, status=1).stderr
    environment.pretend_installed("tqdm", "4.67.0")
    run("sh", "-c", upgrade, cwd=clone)
    assert ["bnbcore" in info.name for info in environment.site.glob("bitsandbytes-*")] == [True]


def test_install_from_sdists(dist, environment, tmp_path):
    for source in "core", "plugins/cu128":
        run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, source, cwd=ROOT)
    sdists = tmp_path.glob("*.tar.gz")
    options = {"BNB_CUDA_ARCHS": archs_of("cu128"), "BNB_COMPRESSOR": "toolkit"}
    result = environment.pip("install", "--no-deps", "--no-cache-dir", "--verbose", *sdists, **options)
    assert " 0 units to compile" in result.stdout + result.stderr
    assert environment.doctor("12.9")["selected"] == "cu128"
    manifest = json.loads(next(environment.folder.glob(f"lib/*/site-packages/bnb_cu128/{MANIFEST_FILE}")).read_text())
    assert (manifest["compressor"], manifest["support"]["lowest_driver"]) == ("toolkit", 550)


@pytest.fixture
def clone(tmp_path):
    for part in "core", "csrc", "plugins":
        shutil.copytree(ROOT / part, tmp_path / "clone" / part, ignore=shutil.ignore_patterns("__pycache__"))
    for file in "LICENSE", "Makefile":
        shutil.copy(ROOT / file, tmp_path / "clone")
    return tmp_path / "clone"


def test_a_new_toolkit_is_one_folder(environment, clone):
    project = (clone / "plugins/cu130/pyproject.toml").read_text()
    (clone / "plugins/cu199").mkdir()
    (clone / "plugins/cu199/pyproject.toml").write_text(project.replace("cu130", "cu199").replace("13.0", "19.9"))
    assert "cu199" in run("make", "list-wheels", cwd=clone).stdout.split()
    # This builds the wheel from the sdist, far from the folders.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "core", cwd=clone)
    for source in [wheel_of(clone / "dist", "core")], ["--editable", clone / "core"]:
        environment.pip("install", "--no-deps", "--force-reinstall", *source)
        assert environment.doctor("19.9", status=1, driver="19.9")["fix"].endswith("plugins/cu199")
        assert environment.doctor("12.4", status=1)["fix"].endswith("plugins/cu126")


def test_install_from_git(dist, environment, clone):
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], ["commit", "--no-verify", "--message=Copy"]:
        run(*git, *arguments, cwd=clone)
    environment.pip("install", "--no-deps", f"git+{clone.as_uri()}#subdirectory=core")
    fix = [word.strip("'") for word in environment.doctor("13.0", status=1)["fix"].split()]
    assert fix[-1].startswith(f"git+{clone.as_uri()}@")
    environment.pip(*fix[1:], "--no-cache-dir", BNB_CUDA_ARCHS=archs_of("cu130"))
    assert environment.doctor("13.0")["selected"] == "cu130"


@pytest.mark.parametrize("compressor", ["host", "toolkit"])
def test_modes_shrink_real_kernels_in_order(dist, compressor):
    manifest, images = read(wheel_of(dist, "cu128"), "cu128")
    images = {key: image for key, image in images.items() if key[0] == "dequantize"}
    sizes = []
    for mode in COMPRESS_MODES:
        packed, library = pack(images, Options(manifest.support, compressor, mode))
        sizes.append(len(library))
        for (family, target), image in images.items():
            unpacked = unpack(library, packed.codec, packed.images[str(target)][family])
            if compressor == "host":
                assert unpacked == image
            else:
                magic, _, header, body = struct.unpack_from("<IHHQ", unpacked)
                assert (magic, header + body) == (0xBA55ED50, len(unpacked))
    assert sizes == sorted(set(sizes), reverse=True)
