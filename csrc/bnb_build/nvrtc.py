"""NVRTC, through ctypes."""

import ctypes
import functools
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

from .errors import BuildError
from .sources import Unit


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    # NVRTC opens its builtins by name alone, which only works once they are loaded.
    for builtins in path.parent.glob("*nvrtc-builtins*"):
        if ".alt." not in builtins.name and builtins.suffix != ".a":
            ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(path))
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def strings(texts: Iterable[str]) -> ctypes.Array[c_char_p]:
    """A C array of strings."""
    encoded = [text.encode() for text in texts]
    return (c_char_p * len(encoded))(*encoded)


def compile_unit(path: Path, unit: Unit) -> tuple[bytes, str]:
    """The cubin or the NUL-terminated PTX, and the compiler's log."""
    library = _load(path)
    program = c_void_p()

    def check(status: int, log: str = "") -> None:
        if status:
            raise BuildError(f"Compiling {unit} failed with {library.nvrtcGetErrorString(status).decode()}\n{log}")

    def fetch(what: str) -> bytes:
        size = c_size_t()
        check(getattr(library, f"nvrtcGet{what}Size")(program, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(library, f"nvrtcGet{what}")(program, buffer))
        return buffer.raw

    contents, names = strings(unit.includes.values()), strings(unit.includes)
    check(library.nvrtcCreateProgram(byref(program), unit.source.encode(), b"entries.cu", len(names), contents, names))
    try:
        status = library.nvrtcCompileProgram(program, len(unit.flags), strings(unit.flags))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        check(status, log)
        return fetch("PTX" if unit.target.is_ptx else "CUBIN"), log
    finally:
        library.nvrtcDestroyProgram(byref(program))
