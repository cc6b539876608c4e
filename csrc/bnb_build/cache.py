"""Build results, kept between builds under a hash of all that they depend on."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("BNB_BUILD_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bnb-core"


def path_for(label: str, *inputs: str | bytes) -> Path:
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(hashlib.sha256(item.encode() if isinstance(item, str) else item).digest())
    return folder() / f"{digest.hexdigest()[:32]}-{label}"


def _stamp(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def read(path: Path) -> bytes | None:
    """None for an entry that is missing or damaged."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if _stamp(path).read_bytes() == hashlib.sha256(data).digest():
            return data
    return None


def write(path: Path, data: bytes) -> None:
    """Publish by rename, since builds may run side by side. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        for destination, content in (path, data), (_stamp(path), hashlib.sha256(data).digest()):
            draft = path.with_name(uuid.uuid4().hex)
            draft.write_bytes(content)
            draft.replace(destination)
