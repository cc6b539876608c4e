"""CUDA versions: their spellings, and the order in which toolkits suit a build of torch."""

import re
from collections.abc import Iterable

from packaging.version import Version

CudaVersion = tuple[int, int]

_SPELLING = re.compile(r"(?:cu(?!.*\.))?([1-9][0-9])\.?(0|[1-9][0-9]?)")


def parse(version: str) -> CudaVersion:
    """The major and minor of a dotted version."""
    parsed = Version(version)
    return parsed.major, parsed.minor


def dotted(version: CudaVersion) -> str:
    return f"{version[0]}.{version[1]}"


def plugin_name(toolkit: str) -> str:
    """`cu128` for `12.8`."""
    return "cu{}{}".format(*parse(toolkit))


def toolkit_of(spelling: str) -> str | None:
    """`12.8` for `128`, `12.8` or `cu128`, in any letter case and with spaces around. None for anything else."""
    match = _SPELLING.fullmatch(spelling.strip().lower())
    return f"{match[1]}.{match[2]}" if match else None


def rank(torch_cuda: str, toolkits: Iterable[str]) -> list[str]:
    """The toolkits that suit torch's CUDA version, best first.

    Its own version comes first, then lower minors descending, then higher minors ascending. Never another major.
    """
    major, minor = parse(torch_cuda)

    def distance(toolkit: str) -> tuple[bool, int]:
        difference = parse(toolkit)[1] - minor
        return difference > 0, abs(difference)

    return sorted((toolkit for toolkit in toolkits if parse(toolkit)[0] == major), key=distance)
