"""Packs compiled images into a library, the inverse of `bnb_core.plugins.cuda.library`."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from bnb_core.plugins.cuda.library import Image, check_codec
from bnb_core.plugins.cuda.manifest import Manifest
from bnb_core.plugins.cuda.support import Target, targets_of
from bnb_core.plugins.errors import Unusable

from . import cache, nvfatbin, toolkit
from .errors import BuildError
from .options import Options

_HOST_CODECS = {"none": "stored", "speed": "zlib", "balance": "xz", "size": "xz"}
# Unpacking stops at the end of the wanted image, so the GPUs that are used most come first in a stream.
_MOST_USED = (90, 80, 89, 120, 100)


def pack(images: Mapping[tuple[str, Target], bytes], options: Options) -> tuple[Manifest, bytes]:
    """The manifest and library for images keyed by family and target."""
    mode = options.compress_mode
    if options.compressor == "toolkit":
        path = toolkit.find("nvfatbin", options.support.toolkit).path
        images = {key: nvfatbin.wrap(path, image, key[1], mode) for key, image in images.items()}
        mode = "none"
    codec = _HOST_CODECS[mode]
    try:
        check_codec(codec)
    except Unusable:
        raise BuildError(
            f"compress-mode {mode} needs the lzma module, which this Python was built without. "
            "Use another Python, or set BNB_COMPRESS_MODE=speed."
        ) from None

    # A family's cubins resemble each other, so `size` gives them one stream.
    groups: dict[object, list[tuple[str, Target]]] = {}
    for family, target in sorted(images, key=lambda key: _place(key[1])):
        groups.setdefault((family, target.is_ptx if mode == "size" else target), []).append((family, target))
    plain = [b"".join(images[key] for key in keys) for keys in groups.values()]
    with ThreadPoolExecutor() as pool:
        streams = list(pool.map(_compress, plain, [codec] * len(plain)))

    index: dict[str, dict[str, Image]] = {str(target): {} for target in targets_of(options.support.archs)}
    offset = 0
    for keys, unpacked, stream in zip(groups.values(), plain, streams, strict=True):
        start = 0
        for family, target in keys:
            image = images[family, target]
            index[str(target)][family] = Image(offset, len(stream), len(unpacked), start, len(image), zlib.crc32(image))
            start += len(image)
        offset += len(stream)
    return Manifest(options.support, options.compressor, options.compress_mode, codec, index), b"".join(streams)


def _place(target: Target) -> int:
    return _MOST_USED.index(target.number) if target.number in _MOST_USED else len(_MOST_USED)


def _compress(data: bytes, codec: str) -> bytes:
    if codec == "stored":
        return data
    if codec == "zlib":
        return zlib.compress(data, 9)
    import lzma

    # Instructions are 16 bytes long, so the position within 16 bytes predicts better than the previous byte.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": max(len(data), 4096), "lc": 0, "lp": 4, "pb": 4}]
    path = cache.path_for("stream.xz", repr(filters), data)
    if (stream := cache.read(path)) is None:
        stream = lzma.compress(data, check=lzma.CHECK_NONE, filters=filters)
        cache.write(path, stream)
    return stream
