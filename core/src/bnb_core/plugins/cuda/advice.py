"""Which plugin to install, and the command that does it."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlparse

import importlib_metadata

from ..errors import Unusable
from .support import Support
from .versions import CudaVersion, rank

# The default builds of the plugins that this project offers. They only inform advice: any installed plugin is used.
OFFERED = {
    support.toolkit: support
    for support in (
        Support("11.8", ("60", "70", "75", "80", "89", "90"), 450, "11.0"),
        Support("12.6", ("60", "70", "75", "80", "87", "89", "90a"), 525, "12.0"),
        Support("12.8", ("70", "75", "80", "89", "90a", "100", "120"), 525, "12.0"),
        Support("13.0", ("75", "80", "87", "89", "90a", "100", "110", "120"), 580, "13.0"),
    )
}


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
