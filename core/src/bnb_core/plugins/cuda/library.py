"""The kernel library: compressed streams end to end, each holding one or more images of a family."""

import importlib
import zlib
from dataclasses import dataclass

from ..errors import Cause, Unusable

LIBRARY_FILE = "kernels.bin"
# No stream may claim to unpack to more than this.
MAX_UNPACKED_BYTES = 1 << 28


@dataclass(frozen=True)
class Image:
    """Where a cubin, fatbin or PTX lies: `size` bytes from `start` of an unpacked stream."""

    stream_offset: int
    stream_size: int
    stream_unpacked_size: int
    start: int
    size: int
    crc32: int

    def __post_init__(self) -> None:
        if not all(type(value) is int for value in vars(self).values()):
            raise TypeError(f"{self} must hold whole numbers")


def check_codec(codec: str) -> None:
    """Raise `Unusable` if this Python lacks the standard module that a library was compressed with."""
    if codec == "xz":
        try:
            importlib.import_module("lzma")
        except ImportError:
            raise Unusable(
                Cause.NO_DECOMPRESSOR, "it is compressed with xz, and this Python was built without the lzma module"
            ) from None


def unpack(library: bytes, codec: str, image: Image) -> bytes:
    """Unpack a stream as far as the end of `image`, and never further than its stated size."""
    end = image.start + image.size
    if not 0 <= image.start < end <= image.stream_unpacked_size <= MAX_UNPACKED_BYTES:
        raise Unusable(Cause.DAMAGED, f"its library states an impossible size, {image.stream_unpacked_size} bytes")
    stream = memoryview(library)[image.stream_offset : image.stream_offset + image.stream_size]
    unpacked = _decompress(stream, codec, end + 1)
    if len(unpacked) > image.stream_unpacked_size:
        raise Unusable(Cause.DAMAGED, f"its library unpacks beyond the stated {image.stream_unpacked_size} bytes")
    data = unpacked[image.start : end]
    if len(data) != image.size or zlib.crc32(data) != image.crc32:
        raise Unusable(Cause.DAMAGED, "its library does not unpack to what the manifest states")
    return data


def _decompress(stream: memoryview, codec: str, limit: int) -> bytes:
    if codec == "stored":
        return bytes(stream[:limit])
    try:
        if codec == "zlib":
            return zlib.decompressobj().decompress(stream, limit)
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MAX_UNPACKED_BYTES).decompress(stream, limit)
    except Exception as error:  # lzma's own error class cannot be named where the module is missing
        raise Unusable(Cause.DAMAGED, f"its library cannot be unpacked ({error})") from error
