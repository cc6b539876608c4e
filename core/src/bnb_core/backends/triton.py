"""Opens the backend of the Triton plugin, which holds both the kernels and their launchers."""

import warnings

import torch

from ..plugins import Cause, PluginError, PluginWarning
from ..plugins import triton as plugin
from ..plugins.errors import Unusable
from .backend import Backend
from .cuda import backend as cuda

_warned: set[str] = set()


def open_backend(device: torch.device, pinned: bool) -> Backend | None:
    """None unless the plugin serves the device. A GPU that it cannot serve gets a warning, or an error if `pinned`."""
    if device.type not in ("cuda", "xpu"):
        return None
    try:
        return _open(device, pinned)
    except Unusable as error:
        # An NVIDIA GPU has had the warning that names its own plugin.
        if pinned or error.cause is not Cause.ABSENT or not cuda.serves(device):
            report(error.reason, pinned)
    return None


def attempt(device: torch.device, pinned: bool) -> Backend:
    """For the doctor. Raises `Unusable`, even for a GPU that is only full for now."""
    try:
        return _open(device, pinned)
    except torch.cuda.OutOfMemoryError as error:
        raise Unusable(Cause.CRASHED, str(error)) from error


def _open(device: torch.device, pinned: bool) -> Backend:
    backend: Backend = plugin.load()(device, pinned, cuda.DriverOnly() if cuda.serves(device) else Backend())
    return backend


def report(reason: str, pinned: bool, what: str = "this GPU") -> None:
    """Raise if `pinned`, and otherwise warn, once for each reason."""
    problem = f"bnb-{plugin.NAME} cannot serve {what}"
    if pinned:
        raise PluginError(f"BNB_CORE_BACKEND={plugin.NAME} rules out the reference path, but {problem}: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        message = f"{problem}, so bnb-core uses its much slower reference path: {reason}"
        warnings.warn(message, PluginWarning, stacklevel=2)
