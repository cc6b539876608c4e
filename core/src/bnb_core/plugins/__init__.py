"""Discovers, ranks and reads kernel plugins. Imports no torch, so that diagnosis works on a broken install."""

from functools import partial

from .._released.paths import moved_child
from .cuda.discovery import discover
from .cuda.plugin import Plugin
from .cuda.selection import Candidate, Selection, select
from .cuda.versions import rank
from .errors import Cause, PluginError, PluginWarning

__all__ = ["Candidate", "Cause", "Plugin", "PluginError", "PluginWarning", "Selection", "discover", "rank", "select"]
__getattr__ = partial(moved_child, __name__)
