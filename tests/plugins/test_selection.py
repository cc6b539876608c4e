import json
import shutil
import sys

import pytest

from bnb_core.plugins import Cause, select
from bnb_core.plugins.cuda.advice import OFFERED, install_command
from bnb_core.plugins.cuda.library import LIBRARY_FILE
from bnb_core.plugins.cuda.manifest import MANIFEST_FILE
from bnb_core.plugins.cuda.support import Support
from plugins.fakes import rebuilt, rewrite, write_distribution

INSTALL = "pip install --no-deps ./plugins/"
REINSTALL = "pip install --no-deps --force-reinstall ./plugins/"
UNPIN = "unset BNB_CUDA_VERSION"


@pytest.fixture
def all_four(install):
    return {toolkit: install(toolkit) for toolkit in OFFERED}


@pytest.mark.parametrize(
    ("torch_cuda", "capability", "driver", "expected"),
    [
        pytest.param("11.8", 90, (11, 0), "cu118", id="torch-cu118"),
        pytest.param("12.1", 90, (12, 0), "cu126", id="torch-cu121"),
        pytest.param("12.4", 90, (12, 0), "cu126", id="torch-cu124"),
        pytest.param("12.6", 90, (12, 0), "cu126", id="torch-cu126"),
        pytest.param("12.8", 90, (12, 0), "cu128", id="torch-cu128"),
        pytest.param("12.9", 90, (12, 0), "cu128", id="torch-cu129"),
        pytest.param("13.0", 90, (13, 0), "cu130", id="torch-cu130"),
        pytest.param("13.2", 90, (13, 0), "cu130", id="torch-cu132"),
        pytest.param("12.8", 61, (12, 8), "cu126", id="next-has-the-code"),
        pytest.param("12.6", 120, (12, 8), "cu126", id="ptx-counts-as-code"),
        pytest.param("12.6", 100, (12, 4), "cu128", id="ptx-needs-the-toolkits-driver"),
    ],
)
def test_choice(all_four, torch_cuda, capability, driver, expected):
    selection = select(torch_cuda, capability, driver)
    assert (selection.plugin.name, selection.problem, selection.fix) == (expected, "", None)
    assert sorted(candidate.name for candidate in selection.candidates) == ["cu118", "cu126", "cu128", "cu130"]


def test_torch_without_cuda_misses_nothing(all_four):
    selection = select(None, None, None)
    assert (selection.plugin, selection.problem) == (None, "")


FAULTS = [
    pytest.param(rewrite(LIBRARY_FILE, lambda data: data[:-1]), Cause.DAMAGED, "truncated", id="truncated"),
    pytest.param(rewrite(LIBRARY_FILE, lambda data: b"\0" + data[1:]), Cause.DAMAGED, "checksum", id="changed-byte"),
    pytest.param(lambda package: (package / LIBRARY_FILE).unlink(), Cause.DAMAGED, LIBRARY_FILE, id="no-library"),
    pytest.param(rewrite(MANIFEST_FILE, lambda data: data[:99]), Cause.DAMAGED, "manifest", id="manifest-cut"),
    pytest.param(rewrite(MANIFEST_FILE, lambda data: b"[]"), Cause.DAMAGED, "manifest", id="manifest-is-a-list"),
    pytest.param(rewrite(MANIFEST_FILE, lambda data: b"[" * 10**5), Cause.DAMAGED, "manifest", id="manifest-too-deep"),
    pytest.param(
        rewrite(MANIFEST_FILE, lambda data: data.replace(b'"start": 0', b'"start": 1')),
        Cause.DAMAGED,
        "checksum",
        id="manifest-edited",
    ),
    pytest.param(rebuilt(lambda m: m["support"].update(toolkit="12.6")), Cause.DAMAGED, "12.6", id="other-toolkit"),
    pytest.param(rebuilt(lambda m: m["support"].update(archs=["x"])), Cause.DAMAGED, "manifest", id="bad-arch"),
    pytest.param(rebuilt(lambda m: m["images"].pop("sm_90a")), Cause.DAMAGED, "manifest", id="target-not-indexed"),
    pytest.param(rebuilt(lambda m: m.update(core_version="0.0.9")), Cause.STALE, "bnb-core 0.0.9", id="other-core"),
    pytest.param(
        rebuilt(lambda m: m["kernels"].update(quantize_4bit_f16="i32 n")),
        Cause.STALE,
        "quantize_4bit_f16",
        id="other-parameters",
    ),
    pytest.param(rebuilt(lambda m: m["kernels"].popitem()), Cause.STALE, "other sources", id="kernel-missing"),
    pytest.param(rewrite("__init__.py", lambda _: b"1 / 0"), Cause.CRASHED, "ZeroDivisionError", id="raises"),
    pytest.param(rewrite("__init__.py", lambda _: b"raise SystemExit"), Cause.CRASHED, "SystemExit", id="exits"),
    pytest.param(shutil.rmtree, Cause.CRASHED, "ModuleNotFoundError", id="package-gone"),
]


@pytest.mark.parametrize(("fault", "cause", "words"), FAULTS)
def test_faulty_plugin_gives_cause_and_fix(install, fault, cause, words):
    fault(install("12.8"))
    selection = select("12.8", 90, (12, 8))
    assert (selection.plugin, selection.candidates[0].cause, selection.fix) == (None, cause, f"{REINSTALL}cu128")
    assert words in selection.problem
    assert selection.problem.endswith(selection.fix)


@pytest.mark.parametrize(("fault", "cause", "words"), FAULTS)
def test_faulty_plugin_gives_way_to_the_next_unless_pinned(install, monkeypatch, fault, cause, words):
    install("12.6")
    fault(install("12.8"))
    assert select("12.8", 90, (12, 8)).plugin.name == "cu126"
    monkeypatch.setenv("BNB_CUDA_VERSION", "128")
    selection = select("12.8", 90, (12, 8))
    assert (selection.plugin, selection.pinned) == (None, True)
    assert words in selection.problem


@pytest.mark.parametrize(
    ("installed", "machine", "words", "fix"),
    [
        pytest.param([], ("12.4", 90, (12, 4)), "No plugin is installed", f"{INSTALL}cu126", id="missing"),
        pytest.param(["13.0"], ("12.9", 90, (13, 0)), "torch uses CUDA 12.9", f"{INSTALL}cu128", id="other-major"),
        pytest.param(["12.8"], ("12.8", 61, (12, 8)), "no code for sm_61", f"{INSTALL}cu126", id="gpu-of-a-sibling"),
        pytest.param(["13.0"], ("13.0", 90, (12, 8)), "needs driver 580 (CUDA 13.0)", None, id="driver-too-old"),
        pytest.param(["13.0"], ("13.0", 130, (12, 8)), "only through PTX", None, id="driver-too-old-for-ptx"),
        pytest.param([], ("13.0", 90, (12, 8)), "driver first", f"{INSTALL}cu130", id="missing-and-driver-too-old"),
        pytest.param(["11.8"], ("11.8", 35, (11, 8)), "No plugin has code for sm_35", None, id="unknown-gpu"),
        pytest.param([], ("14.0", 90, (10, 2)), "Update the NVIDIA driver", None, id="driver-too-old-for-all"),
        pytest.param(
            [], ("14.0", 90, (14, 0)), "pin it", f"{INSTALL}cu130 && export BNB_CUDA_VERSION=cu130", id="later-major"
        ),
    ],
)
def test_no_plugin_fits(install, installed, machine, words, fix):
    for toolkit in installed:
        install(toolkit)
    selection = select(*machine)
    assert (selection.plugin, selection.pinned, selection.fix) == (None, False, fix)
    assert words in selection.problem


@pytest.mark.parametrize(
    "support",
    [
        pytest.param(Support("12.8", ("120",), 525, "12.0"), id="slim"),
        pytest.param(Support("12.8", ("90a",), 550, "12.4"), id="compressed-by-the-toolkit"),
    ],
)
def test_custom_build_that_cannot_run_points_to_the_default(install, support):
    install("12.8", support)
    assert "Install the default build of bnb-cu128" in select("12.8", 90, (12, 2)).problem


def test_python_without_lzma(install, monkeypatch):
    install("12.8")
    install("13.0", mode="speed")
    monkeypatch.setitem(sys.modules, "lzma", None)
    selection = select("12.8", 90, (13, 0))
    assert "without the lzma module" in selection.problem
    assert "BNB_COMPRESS_MODE=speed" in selection.fix
    assert select("13.0", 90, (13, 0)).plugin.image("quantize", 90)


@pytest.mark.parametrize("pin", ["128", "12.8", "cu128", "CU128", "Cu128", "  128 ", "12.8\r\n", "\tcu128", "128\xa0"])
def test_pin_supersedes_the_ranking_across_majors(all_four, monkeypatch, pin):
    monkeypatch.setenv("BNB_CUDA_VERSION", pin)
    selection = select("13.0", 90, (13, 0))
    assert (selection.plugin.name, selection.pinned) == ("cu128", True)


@pytest.mark.parametrize("pin", ["", "  "])
def test_empty_pin_is_unset(all_four, monkeypatch, pin):
    monkeypatch.setenv("BNB_CUDA_VERSION", pin)
    selection = select("13.0", 90, (13, 0))
    assert (selection.plugin.name, selection.pinned) == ("cu130", False)


@pytest.mark.parametrize(
    "pin",
    ["12", "cu", "latest", "12,8", "12.8.1", "12.", "-128", "1208", "12 8", '"128"', "\u0661\u0662\u0668", "9" * 5000],
)
def test_malformed_pin(all_four, monkeypatch, pin):
    monkeypatch.setenv("BNB_CUDA_VERSION", pin)
    selection = select("12.8", 90, (13, 0))
    assert (selection.plugin, selection.pinned, selection.fix) == (None, True, UNPIN)
    assert "is not a CUDA version. Write it as 128, 12.8 or cu128" in selection.problem


@pytest.mark.parametrize(
    ("pin", "capability", "words", "fix"),
    [
        pytest.param("126", 90, "not installed (found: cu128, cu130)", f"{INSTALL}cu126", id="not-installed"),
        pytest.param("124", 90, "bnb-cu124, which is not installed", UNPIN, id="not-offered"),
        pytest.param("130", 90, "Update the NVIDIA driver", UNPIN, id="driver-too-old"),
        pytest.param("130", 70, "no code for sm_70", UNPIN, id="no-code"),
    ],
)
def test_pin_never_falls_back(install, monkeypatch, pin, capability, words, fix):
    install("12.8")
    install("13.0")
    monkeypatch.setenv("BNB_CUDA_VERSION", pin)
    selection = select("12.8", capability, (12, 8))
    assert (selection.plugin, selection.pinned, selection.fix) == (None, True, fix)
    assert words in selection.problem


def test_toolkit_that_the_core_has_not_heard_of(install):
    install("13.0")
    install("13.10", Support("13.10", ("130",), 580, "13.0"))
    assert select("13.11", 130, (13, 11)).plugin.name == "cu1310"


@pytest.mark.parametrize(
    "entry_points", [b"\xff\xfe", b"[bnb_core.plugins]\nno equals sign", b"[bnb_core.plugins]\nrocm7 = absent"]
)
def test_broken_neighbour_hides_no_plugin(site, install, entry_points):
    write_distribution(site, "neighbour", entry_points=entry_points)
    install("12.8")
    assert [candidate.name for candidate in select("12.8", 90, (12, 8)).candidates] == ["cu128"]


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        pytest.param({"url": "file://{}/my%20clone/core"}, "'{}/my clone/plugins/cu128'", id="clone"),
        pytest.param({"url": "file://{}/dist/core.whl"}, "--no-index --find-links {}/dist bnb-cu128", id="wheels"),
        pytest.param({"url": "file://{}/gone/core"}, "./plugins/cu128", id="origin-gone"),
        pytest.param(
            {"url": "file://{}/repo", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "'git+file://{}/repo@abc#subdirectory=plugins/cu128'",
            id="git",
        ),
    ],
)
def test_install_command_follows_the_core(site, tmp_path, origin, expected):
    (tmp_path / "my clone" / "plugins" / "cu128").mkdir(parents=True)
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist" / "bnb_cu128-0.1.0-py3-none-any.whl").touch()
    record = json.dumps({**origin, "url": origin["url"].format(tmp_path)})
    (site / "bnb_core-0.1.0.dist-info" / "direct_url.json").write_text(record)
    assert install_command("cu128") == f"pip install --no-deps {expected.format(tmp_path)}"
