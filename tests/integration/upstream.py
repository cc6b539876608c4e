"""The real bitsandbytes. It has the meta-package's name, so it gets a folder and processes of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

VERSION = "0.50.2"
# `==` would accept the meta-package too.
REQUIREMENT = f"bitsandbytes==={VERSION}"
TESTS = Path(__file__).parents[1]


def run(*command, path=(), folder=None, **variables):
    """Run Python with `path` ahead of everything that is installed, and return what it prints.

    `folder` is where it runs. An empty variable is unset.
    """
    search = os.pathsep.join(map(str, [*path, *filter(None, [os.environ.get("PYTHONPATH")])]))
    # Importing bitsandbytes would otherwise look for kernels on the model hub.
    environment = {**os.environ, "PYTHONPATH": search, "HF_HUB_OFFLINE": "1", **variables}
    environment = {name: value for name, value in environment.items() if value}
    arguments = [sys.executable, *map(str, command)]
    result = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def installed(cache):
    """The folder that BNB_TEST_UPSTREAM names, or one in pytest's cache, which is filled on first use."""
    if named := os.environ.get("BNB_TEST_UPSTREAM"):
        return Path(named)
    folder = cache.mkdir("upstream") / VERSION
    with FileLock(folder.parent / "lock"), tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        if not folder.exists():
            run("-m", "pip", "install", "--no-deps", "--target", Path(staging, "site"), REQUIREMENT)
            Path(staging, "site").rename(folder)
    return folder
