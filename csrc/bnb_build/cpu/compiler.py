"""Compiles each source once for each level, and links the objects into one library."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bnb_core.plugins.cpu.manifest import library_file
from bnb_core.plugins.cpu.table import LEVELS, header

from .. import cache
from ..errors import BuildError
from .platforms import Platform

SOURCES = Path(__file__).parents[2] / "cpu"

# Bit-exact kernels need every rounding to be as written. Without a C library there is no errno or stack guard.
_FLAGS = (
    *("-std=gnu11", "-O2", "-g0", "-Wall", "-Werror", "-fPIC", "-fvisibility=hidden", "-ffreestanding"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-stack-protector"),
)
# `bnb_features` in baseline.c must ask the CPU for all that these allow.
_CPUS = {
    None: "baseline",
    "avx2": "x86_64+avx2+fma+f16c",
    "avx512": "x86_64+avx2+fma+f16c+avx512f+avx512bw+avx512dq+avx512vl+avx512vnni",
    "neon": "baseline",
}
_LINKER_FLAGS = {
    "linux": ("-nostdlib", "-s"),
    "win32": ("-nostdlib", "-s"),
    # macOS loads no library that does not name libSystem.
    "darwin": ("-s",),
}


def _zig(*arguments: str | Path, folder: Path) -> None:
    # Zig's own cache would only repeat ours.
    environment = {
        **os.environ,
        "ZIG_LOCAL_CACHE_DIR": str(folder),
        "ZIG_GLOBAL_CACHE_DIR": str(cache.folder() / "zig"),
    }
    command = [sys.executable, "-m", "ziglang", "cc", *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"The C compiler failed:\n{result.stderr}")


def build_library(platform: Platform, extra_flags: Sequence[str] = ()) -> bytes:
    """The library's content. `extra_flags` go to the compiler."""
    headers = [path.read_bytes() for path in sorted(SOURCES.glob("*/*.h"))]
    shared: list[str | bytes] = [importlib.metadata.version("ziglang"), header(), *headers]
    units: list[tuple[Path, str | None]] = [(SOURCES / "baseline.c", None)]
    units += [(source, level) for source in sorted(SOURCES.glob("*/*.c")) for level in LEVELS[platform.architecture]]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "table.h").write_text(header())

        def compile_unit(unit: tuple[Path, str | None]) -> str:
            source, level = unit
            flags = "-target", platform.target, f"-mcpu={_CPUS[level]}", f"-DLEVEL={level}", *_FLAGS, *extra_flags
            out = folder / f"{source.parent.name}-{source.stem}-{level}.o"
            kept = cache.path_for(out.name, *flags, *shared, source.read_bytes())
            if content := cache.read(kept):
                out.write_bytes(content)
            else:
                _zig(*flags, "-I", folder, "-I", SOURCES, "-c", source, "-o", out, folder=folder)
                cache.write(kept, out.read_bytes())
            return out.name

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, units))
        library = library_file(platform.system)
        linking = "-target", platform.target, "-shared", "-O2", *_LINKER_FLAGS[platform.system]
        _zig(*linking, *objects, "-o", library, folder=folder)
        return (folder / library).read_bytes()
