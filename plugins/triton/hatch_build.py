"""Takes the version and the pin from the core. An sdist has them in its PKG-INFO instead."""

from pathlib import Path
from runpy import run_path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class FollowCore(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        core = run_path(str(Path(self.root).parents[1] / "core/src/bnb_core/_version.py"))["__version__"]
        metadata.update(version=core, dependencies=[f"bnb-core=={core}"])
