"""Loads the CPU plugin and chooses its level, or says why it cannot."""

import ctypes
import os
import sys
from dataclasses import dataclass

from importlib_metadata import EntryPoint

from ..cuda.advice import install_command
from ..errors import Cause, Unusable
from ..installed import entry_points, read_files
from . import manifest
from .table import ENUMS, LEVELS

GROUP = "bnb_core.cpu_plugins"
NAME = "cpu"
LEVEL_VARIABLE = "BNB_CPU_LEVEL"


@dataclass(frozen=True)
class Selection:
    """Without a `level`, `reason` is a clause about the plugin, and `fix` is a command if one would help.

    `levels` are all that this CPU can run, lowest first. `cause` is None if the plugin is used, or is not installed.
    """

    reason: str
    level: str | None = None
    levels: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()
    library: ctypes.CDLL | None = None
    cause: Cause | None = None
    fix: str | None = None

    @property
    def is_broken(self) -> bool:
        """Whether the user has something to mend. A missing plugin and an old CPU are no faults."""
        return self.cause not in (None, Cause.NO_CODE)

    @property
    def problem(self) -> str:
        return f"bnb-{NAME} is not used: {self.reason}.{f' Run: {self.fix}' if self.fix else ''}"


def select() -> Selection:
    entry = next((each for each in entry_points(GROUP) if each.name == NAME), None)
    if entry is None:
        return Selection("it is not installed", fix=install_command(NAME))
    try:
        library = _load(entry)
    except Unusable as error:
        return Selection(error.reason, cause=error.cause, fix=install_command(NAME, again=True))
    bits = library.bnb_features()
    features = frozenset(name for bit, name in enumerate(ENUMS["FEATURE"]) if bits >> bit & 1)
    levels = tuple(level for each in LEVELS.values() for level in each if level in features)
    pin = os.environ.get(LEVEL_VARIABLE, "").strip().lower()
    if pin and pin not in levels:
        reason = f"{LEVEL_VARIABLE}={pin!r} is no level of this CPU, which has {' and '.join(levels) or 'none'}"
        return Selection(f"{reason}; change it or unset it", cause=Cause.NOT_PINNED)
    if not levels:
        return Selection("this CPU lacks AVX2, FMA or F16C", cause=Cause.NO_CODE)
    reason = f"{LEVEL_VARIABLE} asks for {pin}" if pin else f"its {levels[-1]} code fits"
    return Selection(reason, pin or levels[-1], levels, features, library)


def _load(entry: EntryPoint) -> ctypes.CDLL:
    name = manifest.library_file(sys.platform)
    folder, (text, library) = read_files(entry, manifest.MANIFEST_FILE, name)
    manifest.check(text, library)
    try:
        return ctypes.CDLL(str(folder / name))
    except OSError as error:
        raise Unusable(Cause.DAMAGED, f"this system cannot load its library ({error})") from error
