"""The hatchling hooks that all plugins share."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

# The repository, or the copy of its needed parts in an sdist.
ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "csrc"), str(ROOT / "core" / "src")]

from bnb_build.cpu import plugin as cpu  # noqa: E402
from bnb_build.errors import BuildError  # noqa: E402
from bnb_build.options import Options  # noqa: E402
from bnb_build.plugin import package_files  # noqa: E402
from bnb_core import __version__  # noqa: E402

_SOURCES = (
    "LICENSE",
    "csrc/**/*.py",
    "core/src/*/__init__.py",
    "core/src/*/_version.py",
    "core/src/*/_released/__init__.py",
    "core/src/*/_released/paths.py",
    "core/src/*/plugins/**/*.py",
)


class PinCore(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = [f"bnb-core=={__version__}"]


class BuildKernels(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging = tempfile.TemporaryDirectory()
        included: dict[str, str] = build_data["force_include"]
        files = self._sdist_files(included) if self.target_name == "sdist" else self._wheel_files(build_data)
        for number, (name, content) in enumerate(files.items()):
            staged = Path(self._staging.name, str(number))
            staged.write_bytes(content)
            included[str(staged)] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()

    @property
    def _is_for_cpus(self) -> bool:
        return bool(self.metadata.name == "bnb-cpu")

    def _wheel_files(self, build_data: dict[str, Any]) -> dict[str, bytes]:
        try:
            if self._is_for_cpus:
                platform = cpu.chosen_platform()
                build_data.update(tag=f"py3-none-{platform.tag}", pure_python=False)
                files = cpu.package_files(platform)
            else:
                files = package_files(Options.read(self.config))
        except BuildError as error:
            raise SystemExit(f"Cannot build {self.metadata.name}. {error}") from None
        files["LICENSE"] = (ROOT / "LICENSE").read_bytes()
        package = self.metadata.name.replace("-", "_")
        return {f"{package}/{name}": content for name, content in files.items()}

    def _sdist_files(self, included: dict[str, str]) -> dict[str, bytes]:
        """An sdist must stand alone, so it gets the shared sources and a pyproject.toml that points to them."""
        project = Path(self.root, "pyproject.toml")
        del included[str(project)]
        kernels = "csrc/cpu/**/*.[ch]" if self._is_for_cpus else "csrc/cuda/**/*.cu*"
        sources = (path for pattern in (*_SOURCES, kernels) for path in sorted(ROOT.glob(pattern)))
        return {
            project.name: project.read_bytes().replace(b'"../../', b'"sources/'),
            **{f"sources/{path.relative_to(ROOT).as_posix()}": path.read_bytes() for path in sources},
        }
