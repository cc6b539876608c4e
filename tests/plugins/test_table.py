"""The kernel table's structs and constants, which Python and the kernels share."""

import ctypes
import dataclasses

import pytest

from bnb_build.sources import units
from bnb_core.plugins.cuda import manifest
from bnb_core.plugins.cuda.support import Target
from bnb_core.plugins.cuda.table import FAMILIES, Family, Param, Struct
from bnb_core.plugins.cuda.table.spec import variants

INNER = Struct("Inner", "const f32* data, i32 flag")
OUTER = Struct("Outer", "i32 first, Inner inner, f32 three[3], T* out, i32 last", (INNER,))


def test_a_struct_is_laid_out_as_c_does():
    class Inner(ctypes.Structure):
        _fields_ = ("data", ctypes.c_void_p), ("flag", ctypes.c_int)

    class Outer(ctypes.Structure):
        _fields_ = (
            ("first", ctypes.c_int), ("inner", Inner), ("three", ctypes.c_float * 3), ("out", ctypes.c_void_p),
            ("last", ctypes.c_int),
        )  # fmt: skip

    three = (ctypes.c_float * 3)(4, 5, 6)
    packed = OUTER.pack(last=8, out=7, three=bytes(three), inner=INNER.packer("data", "flag")(2, 3), first=1)
    assert packed == bytes(Outer(1, Inner(2, 3), three, 7, 8))


def test_wrong_names_and_types_are_refused():
    with pytest.raises(TypeError, match=r"Inner lacks \['flag'\] and has no place for \['flags'\]"):
        INNER.pack(data=1, flags=2)
    with pytest.raises(TypeError, match="The fields of Inner are"):
        INNER.packer("flag", "data")
    with pytest.raises(ValueError, match="list it in `structs`"):
        Param.parse("Inner inner")


def test_the_build_generates_structs_and_constants():
    kernels = variants("copy", "i32 n, *Outer<{T}>", max_threads=32, structs=(OUTER,), T=["f16"])
    (unit,) = units([Family("gather", kernels, constants={"kWidth": 12})], [Target("80")])
    header = unit.includes["table.cuh"]
    assert "constexpr int kWidth = 12;" in header
    assert header.index("struct Inner { const f32* data; i32 flag; };") < header.index("<typename T> struct Outer {")
    assert "f16* out, i32 last) { bnb::copy<f16>(n, Outer<f16>{first, inner, three, out, last}); }" in unit.source


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"constants": {"kThreads": 128, "kTilesInFlight": 4}}, id="constant"),
        pytest.param({"structs": (Struct("Scales", "const f32* absmax"),)}, id="struct"),
    ],
)
def test_a_plugin_with_other_structs_or_constants_is_stale(install, monkeypatch, change):
    package = install("12.8")
    monkeypatch.setitem(FAMILIES, "dequantize", dataclasses.replace(FAMILIES["dequantize"], **change))
    with pytest.raises(manifest.Unusable, match=r"other sources than the core \(\w+ of dequantize differs"):
        manifest.Manifest.loads((package / "manifest.json").read_bytes(), (package / "kernels.bin").read_bytes())
