"""Builds the files of the CPU plugin's package."""

import os
import sysconfig
from collections.abc import Sequence
from platform import machine

from bnb_core.plugins.cpu import manifest

from ..errors import BuildError
from .compiler import build_library
from .platforms import PLATFORMS, Platform

PLATFORM_VARIABLE = "BNB_CPU_PLATFORM"
_SPELLINGS = {"win": "windows", "macosx": "macos", "amd64": "x86_64", "aarch64": "arm64"}


def this_platform() -> str:
    """That of this Python, which may be emulated. It need not be one of `PLATFORMS`."""
    system, *_, architecture = f"{sysconfig.get_platform()}".replace("win32", "win-x86").split("-")
    architecture = machine() if architecture == "universal2" else architecture
    return "-".join(_SPELLINGS.get(word, word) for word in (system, architecture))


def chosen_platform() -> Platform:
    name = os.environ.get(PLATFORM_VARIABLE, "").strip().lower() or this_platform()
    if name not in PLATFORMS:
        raise BuildError(
            f"There are no CPU kernels for {name}. Set {PLATFORM_VARIABLE} to one of: {', '.join(PLATFORMS)}."
        )
    return PLATFORMS[name]


def package_files(platform: Platform, extra_flags: Sequence[str] = ()) -> dict[str, bytes]:
    """The content of each file, by name."""
    library = build_library(platform, extra_flags)
    return {
        "__init__.py": b'"""CPU kernels for bnb-core."""\n',
        manifest.MANIFEST_FILE: manifest.dumps(library).encode(),
        manifest.library_file(platform.system): library,
    }
