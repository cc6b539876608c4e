"""Reads which CUDA plugins the repository has. The core's build runs this file alone, so it imports no sibling."""

import sys
from pathlib import Path
from typing import Any

# What the build stores of them, beside this file.
RECORD_FILE = "offered.json"


def projects(repository: Path) -> list[Path]:
    """The pyproject.toml of each folder such as `plugins/cu128`."""
    return sorted(repository.glob("plugins/cu[0-9]*/pyproject.toml"))


def build_options(repository: Path) -> list[dict[str, Any]]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    read = (tomllib.loads(path.read_text("utf-8")) for path in projects(repository))
    return [project["tool"]["hatch"]["build"]["hooks"]["custom"] for project in read]
