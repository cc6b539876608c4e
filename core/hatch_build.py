"""Records the repository's CUDA plugins in the core, which can then offer them all and recommend a missing one."""

import json
import tempfile
from pathlib import Path
from runpy import run_path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

_PACKAGE = "src/bnb_core/plugins/cuda"


class OfferPlugins(MetadataHookInterface):
    """An sdist has the extras in its PKG-INFO instead."""

    def update(self, metadata: dict[str, Any]) -> None:
        version = run_path(f"{self.root}/src/bnb_core/_version.py")["__version__"]
        projects = run_path(f"{self.root}/{_PACKAGE}/folders.py")["projects"](Path(self.root).parent)
        cuda = [f"bnb-{path.parent.name}=={version}" for path in projects]
        metadata["optional-dependencies"] = {**self.config["extras"], "cuda": cuda}


class RecordPlugins(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging = tempfile.TemporaryDirectory()
        folders = run_path(f"{self.root}/{_PACKAGE}/folders.py")
        record = f"{_PACKAGE}/{folders['RECORD_FILE']}"
        if version == "editable":  # it reads the folders themselves
            build_data["dependencies"].append("tomli; python_version < '3.11'")
        elif not Path(self.root, record).exists():  # an sdist has it
            if not (options := folders["build_options"](Path(self.root).parent)):
                raise SystemExit("Cannot build bnb-core without the plugins/ folder beside it. Use a whole clone.")
            staged = Path(self._staging.name, "record")
            staged.write_text(json.dumps(options))
            build_data["force_include"][str(staged)] = record

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
