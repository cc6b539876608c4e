"""Reads which CUDA plugins the repository has. The core's build runs this file alone, so it imports no sibling."""

import sys
from pathlib import Path
from typing import Any

# What the build stores of them, beside this file.
RECORD_FILE = "offered.json"


def build_options(repository: Path) -> list[dict[str, Any]]:
    """Those of each folder such as `plugins/cu128`."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    projects = (
        tomllib.loads(path.read_text("utf-8")) for path in sorted(repository.glob("plugins/cu[0-9]*/pyproject.toml"))
    )
    return [project["tool"]["hatch"]["build"]["hooks"]["custom"] for project in projects]
