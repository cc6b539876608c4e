"""Discovers, ranks and reads kernel plugins. Imports no torch, so that diagnosis works on a broken install."""

from .discovery import discover
from .errors import Cause, PluginError, PluginWarning
from .plugin import Plugin
from .selection import Candidate, Selection, select
from .versions import rank

__all__ = ["Candidate", "Cause", "Plugin", "PluginError", "PluginWarning", "Selection", "discover", "rank", "select"]
