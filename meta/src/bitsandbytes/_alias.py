"""Gives one of the core's packages a second name."""

import importlib
import pkgutil
import sys
from types import ModuleType


def alias(name: str, package: ModuleType, **additions: object) -> None:
    """Make the module `name` be `package`, which gains the `additions`. A module may call this for its own name.

    Every submodule is aliased too. Python would otherwise run it again, and so duplicate its classes.
    """
    vars(package).update(additions)
    sys.modules[name] = package
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        sys.modules[name + found.name.removeprefix(package.__name__)] = importlib.import_module(found.name)
