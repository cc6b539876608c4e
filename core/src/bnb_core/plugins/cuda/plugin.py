"""An installed plugin whose files have been checked."""

from __future__ import annotations

from dataclasses import dataclass, field

from importlib_metadata import EntryPoint

from ..errors import Cause, PluginError, Unusable
from ..installed import read_files
from .advice import install_command
from .library import LIBRARY_FILE, check_codec, unpack
from .manifest import MANIFEST_FILE, Manifest
from .versions import plugin_name


@dataclass(frozen=True)
class Plugin:
    """Holds the packed library in memory, so that a later reinstall cannot change it under a running process."""

    name: str
    manifest: Manifest = field(repr=False)
    library: bytes = field(repr=False)

    @classmethod
    def load(cls, entry: EntryPoint) -> Plugin:
        """Raises `Unusable` for a plugin that crashes, is damaged or stale, or cannot be unpacked here."""
        _, (text, library) = read_files(entry, MANIFEST_FILE, LIBRARY_FILE)
        manifest = Manifest.loads(text, library)
        if plugin_name(manifest.support.toolkit) != entry.name:
            raise Unusable(Cause.DAMAGED, f"it holds the library of CUDA {manifest.support.toolkit}")
        check_codec(manifest.codec)
        return cls(entry.name, manifest, library)

    def arch_for(self, capability: int) -> int:
        """The architecture that a GPU's cubins or PTX were compiled for."""
        return self.manifest.support.target_for(capability).number

    def families_for(self, capability: int) -> frozenset[str]:
        """The kernel families that a GPU can run."""
        return frozenset(self.manifest.images[str(self.manifest.support.target_for(capability))])

    def image(self, family: str, capability: int) -> bytes:
        """Unpack what the driver loads for one family."""
        target = self.manifest.support.target_for(capability)
        try:
            return unpack(self.library, self.manifest.codec, self.manifest.images[str(target)][family])
        except Unusable as error:
            raise PluginError(
                f"bnb-{self.name} cannot load its {family} kernels: {error.reason}. "
                f"Reinstall it: {install_command(self.name, again=True)}"
            ) from error
