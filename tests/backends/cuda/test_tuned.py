"""Stored plans: they are used, and nothing in their file is trusted. The mock driver plays the GPU."""

import codecs
import json
import warnings
from pathlib import Path

import pytest
import torch

from bnb_core.backends.cuda.backend import CudaBackend
from bnb_core.backends.cuda.matmul4 import tuned
from bnb_core.backends.cuda.matmul4.launch import Form
from bnb_core.backends.cuda.matmul4.plan import Plan
from bnb_core.backends.cuda.matmul4.tuned import TuningWarning, name_of
from bnb_core.cli.doctor.trials import Operands

FORM = Form(torch.bfloat16, 1, 512, 1024, 64, "nf4", False)
SHAPE = "512x1024/64"


@pytest.fixture
def plain(mocked, tmp_path, monkeypatch):
    monkeypatch.setenv("BNB_CORE_TUNING", str(tmp_path / "new" / "folder"))
    return mocked(89)


def reopened(backend):
    return CudaBackend(backend.gpu, tuning=tuned.load(backend.gpu)).matmul4


def store(backend, names, shape=SHAPE):
    path = tuned.path_for(backend.gpu)
    tuned.store(backend.gpu, path, {shape: {str(m): name for m, name in names.items()}})
    return path


def unlikely_plan(backend, m, form=FORM):
    plan = [each for each in backend.matmul4.candidates(form, m) if isinstance(each, Plan)][-1]
    assert plan != backend.matmul4.default(form, m)
    return plan


def test_a_stored_plan_is_launched_for_all_lengths_of_its_tiles(plain, mock_driver):
    plan = unlikely_plan(plain, 16)
    store(plain, {16: name_of(plan)})
    backend, make = CudaBackend(plain.gpu, tuning=tuned.load(plain.gpu)), Operands(torch.device("cpu"))
    for m, dtype in (9, torch.bfloat16), (16, torch.float16):
        x, weight = make.normal(dtype, m, 1024), make.weight4(512, 1024)
        mock_driver.launches.clear()
        backend.prepare_matmul4(x, weight)(x, weight, None, None)
        assert mock_driver.launches[0].geometry[1:4] == (plan.groups, plan.splits, plan.threads)
        assert backend.route_matmul4(x, weight).plan == f"{plan} (tuned)"
    assert backend.matmul4.choose(FORM, 17, True) == plain.matmul4.choose(FORM, 17, True)
    assert backend.limited().matmul4.choose(FORM, 16, True) == plain.matmul4.choose(FORM, 16, True)


@pytest.mark.parametrize(
    ("form", "aligned"),
    [
        pytest.param(FORM, False, id="misaligned"),
        pytest.param(FORM._replace(dtype=torch.float32, granule=0), True, id="float32"),
        pytest.param(FORM._replace(granule=32), True, id="other-blocks"),
        pytest.param(FORM._replace(experts=4), True, id="experts"),
        pytest.param(FORM._replace(has_codebook=True), True, id="codebook"),
    ],
)
@pytest.mark.parametrize("gemm", [False, True])
def test_other_products_keep_their_default(plain, form, aligned, gemm):
    store(plain, {4: "gemm" if gemm else name_of(unlikely_plan(plain, 4))})
    assert reopened(plain).choose(form, 4, aligned) == plain.matmul4.choose(form, 4, aligned)


def test_lengths_between_measured_ones_follow_their_neighbours(plain):
    plans = {m: name_of(unlikely_plan(plain, m)) for m in (1536, 2048)}
    store(plain, {1: "general", 32: "gemm", 256: "gemm", 384: "gemm", **plans, 4096: "gemm"})
    launcher = reopened(plain)
    kernels = {m: launcher.choose(FORM, m, True).kernel.split("_bf16")[0] for m in (1, 20, 300, 1800, 9000)}
    gemm = "dequantize_4bit"
    assert kernels == {1: "matmul4_general", 20: gemm, 300: gemm, 1800: "matmul4_portable", 9000: gemm}
    assert launcher.choose(FORM, 3000, True) == plain.matmul4.choose(FORM, 3000, True)


@pytest.mark.parametrize("capability", [75, 89, 90])
def test_names_tell_candidates_apart_and_include_the_default(mocked, capability):
    launcher, form = mocked(capability).matmul4, FORM._replace(dtype=torch.float16, n=4096, k=4096)
    for m in tuned.LENGTHS:
        candidates = set(launcher.candidates(form, m))
        assert len(set(map(name_of, candidates))) == len(candidates)
        assert {"gemm", launcher.default(form, m)} <= candidates


@pytest.mark.parametrize("edit", ["more stages", "another shape's", "another length's", "nonsense"])
def test_a_plan_that_the_planner_does_not_list_is_never_launched(plain, edit):
    name = {
        "more stages": name_of(unlikely_plan(plain, 16)._replace(stages=9)),
        "another shape's": name_of(unlikely_plan(plain, 16, FORM._replace(n=14336))),
        "another length's": name_of(plain.matmul4.default(FORM, 1)),
        "nonsense": "fastest",
    }[edit]
    store(plain, {128: name})
    with pytest.warns(TuningWarning, match="512x1024 at m = 128 is none.*bnb-core tune"):
        assert reopened(plain).choose(FORM, 128, True) == plain.matmul4.choose(FORM, 128, True)


def changed(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        pytest.param(lambda data: data[:-9], "damaged", id="truncated"),
        pytest.param(lambda data: b"", "damaged", id="empty"),
        pytest.param(lambda data: b"\xff" + data, "damaged", id="not-text"),
        pytest.param(lambda data: b"[" * 100_000, "damaged", id="deep"),
        pytest.param(lambda data: b"[]", "damaged", id="a-list"),
        pytest.param(changed(plans={SHAPE: {"1": 7}}), "damaged", id="a-number-for-a-name"),
        pytest.param(changed(plans=None), "damaged", id="null"),
        pytest.param(changed(build="0"), "another build", id="stale"),
    ],
)
def test_a_spoilt_file_is_ignored_with_a_warning_and_then_replaced(plain, spoil, cause):
    path = store(plain, {1: "gemm"})
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.warns(TuningWarning, match=f"{path.name}: it .*{cause}.*bnb-core tune"):
        assert tuned.load(plain.gpu) is None
    store(plain, {2: "gemm"})
    assert tuned.load(plain.gpu).winners == {SHAPE: {"2": "gemm"}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_still_counts(plain, encoding):
    path = store(plain, {1: "gemm"})
    path.write_bytes(codecs.encode(path.read_text().replace("\n", "\r\n"), encoding))
    assert tuned.load(plain.gpu).winners == {SHAPE: {"1": "gemm"}}


def test_a_rebuilt_plugin_makes_the_file_stale(plain):
    store(plain, {1: "gemm"})
    object.__setattr__(plain.gpu.plugin, "library", plain.gpu.plugin.library + b"!")
    with pytest.warns(TuningWarning, match="another build"):
        assert tuned.load(plain.gpu) is None


def test_storing_adds_shapes_and_a_failure_keeps_the_old_file(plain, monkeypatch):
    store(plain, {1: "gemm"})
    path = store(plain, {1: "general"}, "64x64/64")

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(tuned.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store(plain, {1: "general"})
    assert tuned.load(plain.gpu).winners == {SHAPE: {"1": "gemm"}, "64x64/64": {"1": "general"}}
    assert list(path.parent.iterdir()) == [path]


def test_where_the_file_lies(plain, monkeypatch, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tuned.load(plain.gpu) is None
    assert not (tmp_path / "new").exists()
    monkeypatch.setenv("BNB_CORE_TUNING", " OFF")
    assert tuned.path_for(plain.gpu) is None
    monkeypatch.setenv("BNB_CORE_TUNING", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert tuned.path_for(plain.gpu) == Path.home() / ".cache/bnb-core/tuning/Mock-GPU-132sm-cu128.json"
