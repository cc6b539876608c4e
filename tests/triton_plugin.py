"""The Triton plugin from its sources, whether it is installed or not."""

import functools
import os

import pytest
from packaging.version import Version

import bnb_triton
from bnb_core.backends import Backend
from bnb_core.backends.cuda.backend import DriverOnly, serves

# Triton reads this as it is imported, so a process either compiles kernels or interprets them.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def need_triton():
    triton = pytest.importorskip("triton", reason="needs Triton")
    if Version(triton.__version__) < Version(bnb_triton.OLDEST_TRITON):
        pytest.skip(f"needs Triton {bnb_triton.OLDEST_TRITON}")


@functools.cache
def triton_backend(device):
    """It is pinned, so a kernel that does not compile fails the test. On a CPU, Triton's interpreter runs it."""
    need_triton()
    if device.type != "cpu":
        return bnb_triton.open_backend(device, True, DriverOnly() if serves(device) else Backend())
    from backends.triton.launchers import Interpreting
    from bnb_triton.backend import TritonBackend

    return TritonBackend(Interpreting(), True, Backend())
