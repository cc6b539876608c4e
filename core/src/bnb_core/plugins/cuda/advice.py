"""Which plugin to install, and the command that does it."""

import json
import shlex
import subprocess
import sys
from importlib import resources
from pathlib import Path
from urllib.parse import urlparse

import importlib_metadata

from ..errors import Unusable
from .folders import RECORD_FILE, build_options
from .support import Support
from .versions import CudaVersion, parse, rank

# The first Linux driver of each CUDA version. Windows' numbers fall between the same bounds.
_DRIVERS = {
    384: "9.0", 410: "10.0", 418: "10.1", 440: "10.2", 450: "11.0", 455: "11.1", 460: "11.2", 465: "11.3", 470: "11.4",
    495: "11.5", 510: "11.6", 515: "11.7", 520: "11.8", 525: "12.0", 530: "12.1", 535: "12.2", 545: "12.3", 550: "12.4",
    555: "12.5", 560: "12.6", 565: "12.7", 570: "12.8", 575: "12.9", 580: "13.0", 590: "13.1",
}  # fmt: skip


def _default_builds() -> list[Support]:
    """As the core's build recorded them, or as the folders say where the core runs from a clone."""
    record = resources.files(__package__) / RECORD_FILE
    options = json.loads(record.read_bytes()) if record.is_file() else build_options(Path(__file__).parents[5])
    return sorted(map(Support.of, options), key=lambda support: parse(support.toolkit))


# The plugins that this project offers, oldest first. They only inform advice: any installed plugin is used.
OFFERED = {support.toolkit: support for support in _default_builds()}


def obstacle(toolkit: str, capability: int | None, driver: CudaVersion | None) -> Unusable | None:
    """What keeps the default build of an offered plugin from running on a GPU and driver."""
    try:
        OFFERED[toolkit].check(capability, driver)
    except Unusable as error:
        return error
    return None


def recommend(torch_cuda: str, capability: int | None = None, driver: CudaVersion | None = None) -> str | None:
    """The toolkit of the best offered plugin that would run."""
    return next((toolkit for toolkit in rank(torch_cuda, OFFERED) if not obstacle(toolkit, capability, driver)), None)


def cuda_of_driver(release: int) -> CudaVersion | None:
    """The CUDA version that a driver such as 535 supports, or for one newer than we know, at least supports."""
    known = _DRIVERS | {each.lowest_driver: each.lowest_driver_cuda for each in OFFERED.values()}
    return max((parse(cuda) for first, cuda in known.items() if first <= release), default=None)


def install_command(name: str, *, again: bool = False) -> str:
    """Installs a plugin from where the core came from, and never by a bare name that a stranger could own."""
    words = ["pip", "install", "--no-deps", *(["--force-reinstall"] if again else []), *_source(name)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _source(name: str) -> list[str]:
    from urllib.request import url2pathname  # slow to import

    folder = f"plugins/{name}"
    try:
        origin = json.loads(importlib_metadata.distribution("bnb-core").read_text("direct_url.json") or "")
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}#subdirectory={folder}"]
        parent = Path(url2pathname(urlparse(origin["url"]).path)).parent
        if (parent / folder).is_dir():
            return [str(parent / folder)]
        if any(parent.glob(f"bnb_{name}-*.whl")):
            return ["--no-index", "--find-links", str(parent), f"bnb-{name}"]
    except (importlib_metadata.PackageNotFoundError, OSError, ValueError, LookupError):
        pass  # pip records no origin for what it found by name
    return [f"./{folder}"]
