"""The repository's plugin folders."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
# Those for CUDA.
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/cu*/pyproject.toml"))


def hook_config(plugin):
    project = tomllib.loads((ROOT / "plugins" / plugin / "pyproject.toml").read_text())
    return project["tool"]["hatch"]["build"]["hooks"]["custom"]
