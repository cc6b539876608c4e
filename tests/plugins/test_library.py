import dataclasses
import lzma
import tracemalloc
import zlib

import pytest

from bnb_build.options import COMPRESS_MODES
from bnb_core.plugins import PluginError, select
from bnb_core.plugins.cuda.library import Image, unpack
from bnb_core.plugins.cuda.table import FAMILIES
from bnb_core.plugins.errors import Unusable
from plugins.fakes import image_of, rebuilt


@pytest.mark.parametrize("mode", COMPRESS_MODES)
@pytest.mark.parametrize(("capability", "target"), [(70, "sm_70"), (86, "sm_80"), (90, "sm_90a"), (130, "compute_120")])
def test_each_gpu_gets_its_own_images(install, mode, capability, target):
    install("12.8", mode=mode)
    plugin = select("12.8", capability, (13, 0)).plugin
    arch = target.partition("_")[2]
    assert plugin.arch_for(capability) == int(arch.rstrip("a"))
    assert plugin.families_for(capability) == {name for name, family in FAMILIES.items() if family.builds_for(arch)}
    for family in plugin.families_for(capability):
        assert plugin.image(family, capability) == image_of(family, target)


@pytest.mark.parametrize(
    ("codec", "compress"), [("zlib", zlib.compress), ("xz", lambda data: lzma.compress(data, preset=0))]
)
def test_stream_beyond_its_stated_size_is_not_unpacked(codec, compress):
    stream = compress(bytes(32 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(Unusable, match="beyond the stated 1000 bytes"):
            unpack(stream, codec, Image(0, len(stream), 1000, 0, 1000, zlib.crc32(bytes(1000))))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        pytest.param({"stream_unpacked_size": 1 << 40, "size": 1 << 40}, "impossible size", id="huge"),
        pytest.param({"start": -1}, "impossible size", id="negative"),
        pytest.param({"stream_size": 9}, "does not unpack to", id="stream-cut"),
        pytest.param({"stream_offset": 1}, "cannot be unpacked", id="not-a-stream"),
        pytest.param({"crc32": 0}, "does not unpack to", id="other-content"),
    ],
)
def test_image_that_contradicts_its_stream(change, words):
    stream = lzma.compress(b"code")
    image = Image(0, len(stream), 4, 0, 4, zlib.crc32(b"code"))
    assert unpack(stream, "xz", image) == b"code"
    with pytest.raises(Unusable, match=words):
        unpack(stream, "xz", dataclasses.replace(image, **change))


def test_only_the_family_in_use_is_unpacked(install):
    rebuilt(lambda manifest: manifest["images"]["sm_90a"]["quantize"].update(stream_offset=1))(install("12.8"))
    plugin = select("12.8", 90, (12, 8)).plugin
    assert plugin.image("dequantize", 90) == image_of("dequantize", "sm_90a")
    with pytest.raises(PluginError, match=r"bnb-cu128 cannot load its quantize kernels.*Reinstall it: pip install"):
        plugin.image("quantize", 90)
