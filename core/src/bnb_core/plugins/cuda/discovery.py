"""Finds the installed plugins by their entry points, without running any of them."""

import functools

from importlib_metadata import EntryPoint

from ..installed import entry_points
from .versions import plugin_name, toolkit_of

GROUP = "bnb_core.plugins"


@functools.cache
def discover() -> dict[str, EntryPoint]:
    """The entry point of each installed toolkit, such as `12.8`. Of two copies, the first on the path counts."""
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(GROUP):
        toolkit = toolkit_of(entry.name)
        if toolkit and entry.name == plugin_name(toolkit):
            found.setdefault(toolkit, entry)
    return dict(sorted(found.items()))
