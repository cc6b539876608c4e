"""The toolkit's own compressor, through ctypes."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

from bnb_core.plugins.cuda.support import Target

from .errors import BuildError
from .nvrtc import strings


def wrap(path: Path, image: bytes, target: Target, mode: str) -> bytes:
    """A fatbin that holds one cubin or PTX, compressed so that the driver unpacks it."""
    library = ctypes.CDLL(str(path))
    library.nvFatbinGetErrorString.restype = c_char_p

    def call(name: str, *args: object) -> None:
        if status := getattr(library, name)(*args):
            raise BuildError(f"{name} failed for {target}: {library.nvFatbinGetErrorString(status).decode()}")

    # Without -compress-all, cubins are left as they are.
    flags = ["-compress=false"] if mode == "none" else ["-compress-all", f"-compress-mode={mode}"]
    handle, size = c_void_p(), c_size_t()
    call("nvFatbinCreate", byref(handle), strings(flags), c_size_t(len(flags)))
    try:
        arguments = handle, image, c_size_t(len(image)), target.arch.encode(), b"bnb"
        if target.is_ptx:
            call("nvFatbinAddPTX", *arguments, b"")
        else:
            call("nvFatbinAddCubin", *arguments)
        call("nvFatbinSize", handle, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        call("nvFatbinGet", handle, buffer)
        return buffer.raw
    finally:
        library.nvFatbinDestroy(byref(handle))
