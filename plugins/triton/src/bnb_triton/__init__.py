"""Triton kernels for bnb-core, which finds this package by its entry point and calls `open_backend`."""

import torch
from packaging.version import Version

from bnb_core.backends.backend import Backend
from bnb_core.plugins.errors import Cause, Unusable

OLDEST_TRITON = "3.4"
_FIX = "Install torch 2.8 or later for this GPU, which brings the right Triton"


def open_backend(device: torch.device, pinned: bool, plain: Backend) -> Backend:
    """It builds and loads an empty kernel first, and raises `Unusable` if Triton cannot do that for this device."""
    try:
        import triton

        version = Version(triton.__version__)
    except Exception as error:
        raise Unusable(Cause.CRASHED, f"importing Triton raised {type(error).__name__}: {error}. {_FIX}") from error
    if version.release < Version(OLDEST_TRITON).release:
        raise Unusable(Cause.NO_CODE, f"it needs Triton {OLDEST_TRITON} or later, and finds {version}. {_FIX}")

    from .backend import TritonBackend
    from .launcher import Launcher

    return TritonBackend(Launcher.on(device), pinned, plain)
