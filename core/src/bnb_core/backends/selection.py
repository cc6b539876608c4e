"""Chooses the backend of each device, once."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..plugins import PluginError
from . import triton
from .backend import Backend
from .cpu import backend as cpu
from .cuda import backend as cuda

PIN_VARIABLE = "BNB_CORE_BACKEND"
log = logging.getLogger("bnb_core")


def _reference(device: torch.device, pinned: bool) -> Backend:
    return cuda.DriverOnly() if cuda.serves(device) else Backend()


# Each kind of backend, best first. Its function returns None for a device that it does not serve, and also, unless it
# is pinned, for one that it should serve but cannot.
_KINDS: dict[str, Callable[[torch.device, bool], Backend | None]] = {
    "cuda": cuda.open_backend,
    "triton": triton.open_backend,
    "cpu": cpu.open_backend,
    "reference": _reference,
}
_chosen: dict[torch.device, Backend] = {}


def backend_for(tensor: Tensor) -> Backend:
    """The backend that computes with `tensor`. Raises `PluginError` if a pin cannot be met."""
    return backend_on(tensor.device)


def backend_on(device: torch.device) -> Backend:
    """The same for a device, as a tensor names it: a GPU has its index."""
    return _chosen.get(device) or _chosen.setdefault(device, _choose(device))


def open_backend(name: str, device: torch.device) -> Backend:
    """A backend of the kind that `name` would pin, to pass to `using`."""
    if name not in _KINDS or (backend := _KINDS[name](device, True)) is None:
        raise PluginError(f"There is no backend {name!r} for {device}; the kinds of backend are {', '.join(_KINDS)}")
    return backend


def pinned_kind() -> str:
    """Empty if nothing is pinned."""
    return os.environ.get(PIN_VARIABLE, "").strip().lower()


def _choose(device: torch.device) -> Backend:
    pin = pinned_kind()
    if pin and pin not in _KINDS:
        raise PluginError(
            f"{PIN_VARIABLE}={pin!r} names no backend. Set it to one of {', '.join(_KINDS)}, or unset it."
        )
    opened = (_KINDS[kind](device, kind == pin) for kind in sorted(_KINDS, key=lambda kind: kind != pin))
    backend = next(filter(None, opened))
    log.debug("%s: backend %s, plugin %s", device, backend.name, backend.plugin)
    return backend


@contextmanager
def using(backend: Backend, device: torch.device | str) -> Iterator[Backend]:
    """Serve a device by `backend` for a while, such as the reference or one with a forced plan.

    It holds for the whole process, since a backward runs in a thread of its own.
    """
    if (device := torch.device(device)).index is None or device.type == "cpu":
        device = torch.empty(0, device=device).device
    before = _chosen.get(device)
    _chosen[device] = backend
    try:
        yield backend
    finally:
        if before is None:
            del _chosen[device]
        else:
            _chosen[device] = before
