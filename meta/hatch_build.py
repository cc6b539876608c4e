"""Takes the version, the pins and the extras from the repository. An sdist has them in its PKG-INFO instead."""

from pathlib import Path
from runpy import run_path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class FollowCore(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        repository = Path(self.root).parent
        core = run_path(str(repository / "core/src/bnb_core/_version.py"))["__version__"]
        plugins = sorted(path.parent.name for path in repository.glob("plugins/*/pyproject.toml"))
        metadata["version"] = run_path(f"{self.root}/src/bitsandbytes/_version.py")["version_for"](core)
        metadata["dependencies"] = [f"bnb-core=={core}"]
        extras = {name: [f"bnb-{name}=={core}"] for name in plugins}
        metadata["optional-dependencies"] = {**extras, "cuda": [f"bnb-core[cuda]=={core}"]}
