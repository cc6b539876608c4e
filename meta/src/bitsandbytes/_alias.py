"""Gives one of the core's packages a second name."""

import importlib
import pkgutil
import sys
from types import ModuleType

from bnb_core._released.paths import MOVED


def alias(name: str, package: ModuleType, **additions: object) -> None:
    """Make the module `name` be `package`, which gains the `additions`. A module may call this for its own name.

    Every submodule is aliased too. Python would otherwise run it again, and so duplicate its classes.
    """
    vars(package).update(additions)
    sys.modules[name] = package
    prefix = f"{package.__name__}."
    present = [found.name for found in pkgutil.walk_packages(package.__path__, prefix)]
    moved = [path for old in MOVED if (path := f"bnb_core.{old}").startswith(prefix)]
    for path in *present, *moved:
        sys.modules[f"{name}.{path.removeprefix(prefix)}"] = importlib.import_module(path)
