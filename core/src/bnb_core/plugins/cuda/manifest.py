"""The manifest, which describes a plugin's library. The build writes it and the core reads it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from ..._version import __version__
from ..errors import Cause, Unusable
from .library import Image
from .support import Support, targets_of
from .table import FAMILIES
from .versions import parse

MANIFEST_FILE = "manifest.json"


def signatures() -> dict[str, str]:
    """All that a launch assumes about each kernel, struct and constant of the table."""
    found = {}
    for family in FAMILIES.values():
        for kernel in family.kernels:
            found[kernel.name] = f"{kernel.body}({kernel.declarations}) of {family.name}, {kernel.max_threads} threads"
        for struct in family.all_structs:
            found[f"{struct.name} of {family.name}"] = " ".join(struct.declarations.split())
        found.update({f"{name} of {family.name}": str(value) for name, value in family.constants.items()})
    return found


def _checksum(fields: dict[str, Any], library: bytes) -> str:
    digest = hashlib.sha256(library)
    digest.update(json.dumps(fields, sort_keys=True).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class Manifest:
    """`images` is keyed by target and then by family. `codec` is `stored`, `zlib` or `xz`."""

    support: Support
    compressor: str
    compress_mode: str
    codec: str
    images: dict[str, dict[str, Image]]

    def dumps(self, library: bytes) -> str:
        """The file's text, which ties the library to this core and its kernel table."""
        fields = {"core_version": __version__, **dataclasses.asdict(self), "kernels": signatures()}
        return json.dumps({**fields, "sha256": _checksum(fields, library)}, indent=1)

    @classmethod
    def loads(cls, text: bytes, library: bytes) -> Manifest:
        """Raises `Unusable` if either file is damaged or was built for another core."""
        try:
            fields = json.loads(text)
            # First, because another version may lay out everything else differently.
            if (built_for := fields["core_version"]) != __version__:
                raise Unusable(Cause.STALE, f"it was built for bnb-core {built_for}, and {__version__} is installed")
            if fields.pop("sha256") != _checksum(fields, library):
                raise Unusable(Cause.DAMAGED, "its library or manifest is truncated or damaged (wrong checksum)")
            if changed := fields["kernels"].items() ^ signatures().items():
                raise Unusable(
                    Cause.STALE, f"it was built from other sources than the core ({min(changed)[0]} differs)"
                )
            support = Support(**{**fields["support"], "archs": tuple(fields["support"]["archs"])})
            for version in support.toolkit, support.lowest_driver_cuda:
                parse(version)  # raises here, and not later in the middle of a choice
            images = {
                target: {family: Image(**image) for family, image in fields["images"][target].items()}
                for target in map(str, targets_of(support.archs))
            }
            return cls(support, fields["compressor"], fields["compress_mode"], fields["codec"], images)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Unusable(Cause.DAMAGED, f"its manifest is damaged ({type(error).__name__}: {error})") from error
