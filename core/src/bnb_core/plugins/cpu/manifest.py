"""The manifest, which ties a CPU library to one core. The build writes it, and the core checks it before loading."""

import hashlib
import json

from ..._version import __version__
from ..errors import Cause, Unusable
from .table import header

MANIFEST_FILE = "manifest.json"


def library_file(system: str) -> str:
    """`system` is as in `sys.platform`."""
    return {"win32": "kernels.dll", "darwin": "kernels.dylib"}.get(system, "kernels.so")


def _fields(library: bytes) -> dict[str, str]:
    digests = {"interface": header().encode(), "library": library}
    return {"core_version": __version__, **{name: hashlib.sha256(data).hexdigest() for name, data in digests.items()}}


def dumps(library: bytes) -> str:
    return json.dumps(_fields(library), indent=1)


def check(text: bytes, library: bytes) -> None:
    """Raises `Unusable` if either file is damaged or was built for another core."""
    wanted = _fields(library)
    try:
        found = json.loads(text)
        if (built_for := found["core_version"]) != __version__:
            raise Unusable(Cause.STALE, f"it was built for bnb-core {built_for}, and {__version__} is installed")
        if found["library"] != wanted["library"]:
            raise Unusable(Cause.DAMAGED, "its library is truncated or damaged (wrong checksum)")
        if found["interface"] != wanted["interface"]:
            raise Unusable(Cause.STALE, "it was built from other sources than the core")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Unusable(Cause.DAMAGED, f"its manifest is damaged ({type(error).__name__}: {error})") from error
