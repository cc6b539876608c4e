"""Finds and loads the Triton plugin, or says why it cannot."""

from collections.abc import Callable
from typing import Any

from importlib_metadata import EntryPoint

from .._version import __version__
from .cuda.advice import install_command
from .errors import Cause, Unusable
from .installed import entry_points

GROUP = "bnb_core.triton_plugins"
NAME = "triton"


def find() -> EntryPoint | None:
    """It imports nothing."""
    return next((each for each in entry_points(GROUP) if each.name == NAME), None)


def load() -> Callable[..., Any]:
    """The function that opens a backend. This imports Triton. Raises `Unusable`, whose reason includes the fix."""
    if (entry := find()) is None:
        raise Unusable(Cause.ABSENT, f"it is not installed. Run: {install_command(NAME)}")
    again = f"Run: {install_command(NAME, again=True)}"
    if (version := entry.dist and entry.dist.version) != __version__:
        raise Unusable(Cause.STALE, f"it was built for bnb-core {version}, and {__version__} is installed. {again}")
    try:
        opener: Callable[..., Any] = entry.load()
    except Exception as error:
        raise Unusable(Cause.CRASHED, f"importing it raised {type(error).__name__}: {error}. {again}") from error
    return opener
