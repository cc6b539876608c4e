"""Finds NVIDIA's libraries among the installed wheels."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import importlib_metadata

from bnb_core.plugins.cuda.versions import parse

from .errors import BuildError


@dataclass(frozen=True)
class Component:
    """A shared library, and the full version of the wheel that it came in."""

    path: Path
    version: str


def find(component: str, toolkit: str | None, folder: Path | None = None) -> Component:
    """Find `nvrtc` or `nvfatbin` of a toolkit (None for any), in `folder` or on Python's path."""
    wheel_name = re.compile(rf"nvidia[-_](cuda[-_])?{component}([-_]cu\d+)?")
    file_name = re.compile(rf"lib{component}\.so\.[\d.]+|{component}(64)?_\d+_0\.dll")
    others = []
    for wheel in importlib_metadata.distributions(path=[str(folder)] if folder else sys.path):
        if not wheel_name.fullmatch(wheel.name or ""):
            continue
        if toolkit is None or parse(wheel.version) == parse(toolkit):
            for path in (Path(str(file.locate())) for file in wheel.files or ()):
                if file_name.fullmatch(path.name):
                    return Component(path, wheel.version)
        others.append(f"{wheel.name} {wheel.version}")
    raise BuildError(
        f"{component}{f' {toolkit}' if toolkit else ''} is not installed (found: {', '.join(others) or 'none'}). "
        "Build with isolation, which pip does by default, or install the plugin's build-system.requires."
    )
