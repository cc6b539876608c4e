"""Discovers, ranks and reads kernel plugins. Imports no torch, so that diagnosis works on a broken install."""

from .._released.paths import keep_old_names
from .cuda.discovery import discover
from .cuda.plugin import Plugin
from .cuda.selection import Candidate, Selection, select
from .cuda.versions import rank
from .errors import Cause, PluginError, PluginWarning

__all__ = ["Candidate", "Cause", "Plugin", "PluginError", "PluginWarning", "Selection", "discover", "rank", "select"]
keep_old_names(__name__)
