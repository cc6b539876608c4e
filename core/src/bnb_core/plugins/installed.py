"""Finds installed plugins of any kind, and reads their files."""

import contextlib
from importlib import resources
from pathlib import Path

import importlib_metadata
from importlib_metadata import EntryPoint

from .errors import Cause, Unusable


def entry_points(group: str) -> list[EntryPoint]:
    """In the order of the path. It runs none of them."""
    found: list[EntryPoint] = []
    for distribution in importlib_metadata.distributions():
        # `entry_points()` would fail as a whole on the broken metadata of any one distribution.
        with contextlib.suppress(Exception):
            found += distribution.entry_points.select(group=group)
    return found


def read_files(entry: EntryPoint, *names: str) -> tuple[Path, list[bytes]]:
    """The folder of a plugin's package, and the content of some files in it. Raises `Unusable`."""
    try:
        folder = resources.files(entry.load())
    except (Exception, SystemExit) as error:
        raise Unusable(Cause.CRASHED, f"importing {entry.value} raised {type(error).__name__}: {error}") from error
    try:
        return Path(str(folder)), [(folder / name).read_bytes() for name in names]
    except OSError as error:
        raise Unusable(Cause.DAMAGED, f"one of its files cannot be read ({error})") from error
