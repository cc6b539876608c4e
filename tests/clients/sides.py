"""Runs one function under the meta-package and under the real bitsandbytes, each in a process of its own.

Clients patch transformers, torch and bitsandbytes itself, so none of them is ever imported by pytest's process.
"""

import importlib
import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch

from integration import upstream

_QUIET = {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_DISABLE_AUTO_UPDATES": "1", "AXOLOTL_DO_NOT_TRACK": "1"}


def compare(function, arguments, variables, folder, upstream_folder):
    """Our result of `function(*arguments)`, and upstream's. Each runs in an empty folder under `folder`."""
    name = f"clients.{function.__module__.rpartition('.')[2]}:{function.__name__}"
    # The two run side by side. A pin for our plugins may name a library that upstream lacks.
    ours = {"OMP_NUM_THREADS": "1", **_QUIET, **variables}
    theirs = {**ours, "BNB_CUDA_VERSION": ""}

    def run(side, path, variables):
        (place := folder / side).mkdir()
        command = "-m", __name__, name, json.dumps(arguments)
        upstream.run(*command, path=[*path, upstream.TESTS], folder=place, **variables)
        version, result = torch.load(place / "result.pt", map_location="cpu", weights_only=True)
        assert ("+bnbcore" in version) == (side == "ours"), f"{side} ran under bitsandbytes {version}"
        return result

    with ThreadPoolExecutor(2) as pool:
        return tuple(pool.map(run, ["ours", "theirs"], [[], [upstream_folder]], [ours, theirs]))


def attempt(function, *arguments):
    """One of a job's several cases: its result, or else its error as text, so that the other cases still run."""
    try:
        return function(*arguments)
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        return f"{function.__name__} raised {error!r}"


def succeeded(result):
    assert not isinstance(result, str), result
    return result


def _show_without_upstreams_source(kind, error, trace):
    """This project is written without reading that source, which a plain traceback would print."""
    for frame in traceback.extract_tb(trace):
        line = "" if "bitsandbytes" in Path(frame.filename).parts else frame.line
        print(f"{frame.filename}:{frame.lineno} in {frame.name}: {line}", file=sys.stderr)
    print(f"{kind.__name__}: {error}", file=sys.stderr)


def hide_upstreams_source():
    if metadata.version("bitsandbytes") == upstream.VERSION:
        sys.excepthook = _show_without_upstreams_source


if __name__ == "__main__":
    hide_upstreams_source()
    module, _, function = sys.argv[1].partition(":")
    torch.manual_seed(0)
    result = getattr(importlib.import_module(module), function)(*json.loads(sys.argv[2]))
    torch.save((importlib.import_module("bitsandbytes").__version__, result), "result.pt")
