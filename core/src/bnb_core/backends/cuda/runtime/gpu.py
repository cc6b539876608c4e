"""A GPU together with the plugin that serves it."""

import copy
import threading
import warnings
from collections.abc import Iterable
from ctypes import c_void_p

import torch
from torch import Tensor

from .... import plugins
from ....plugins.cuda import driver
from ....plugins.cuda.selection import fallback
from ....plugins.cuda.table import FAMILIES, KERNELS
from .launcher import Launcher
from .load_failure import load_failure
from .memory import reclaiming

# How the kernel table spells each floating-point type.
TYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
# A backend keeps the plans of this many shapes of weight, and for each the launches of this many shapes of input.
# Beyond that it forgets the least recently used one, which takes tens of microseconds to bind again.
SHAPES_KEPT, LENGTHS_KEPT = 1024, 512


class Gpu:
    """Loads kernels on first use, and knows the properties that launchers choose tiles by."""

    def __init__(self, index: int, device: driver.Device, capability: int, plugin: plugins.Plugin) -> None:
        self.index = index
        self.device = device
        self.capability = capability
        self.plugin = plugin
        self.multiprocessors = device.attribute(driver.MULTIPROCESSOR_COUNT)
        self.shared_per_block = device.attribute(driver.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self.shared_per_multiprocessor = device.attribute(driver.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)
        self.arch = plugin.arch_for(capability)  # of the code
        self.families = plugin.families_for(capability)
        # It is the code that must be sm_90 or later: older code compiled from PTX would not wait.
        self.has_dependent_launch = self.arch >= 90
        self._modules: dict[str, c_void_p] = {}
        self._launchers: dict[str, Launcher] = {}
        self._used: set[str] | None = None

    def limited(
        self, without: Iterable[str], multiprocessors: int | None, shared_bytes: int | None, dependent_launch: bool
    ) -> "Gpu":
        """The same device and loaded kernels, seen as a lesser GPU. `CudaBackend.limited` describes the limits."""
        if unknown := set(without := tuple(without)) - FAMILIES.keys():
            raise ValueError(f"There is no family of kernels {min(unknown)!r}; the table has {', '.join(FAMILIES)}")
        lesser = copy.copy(self)
        lesser.families = self.families - set(without)
        lesser.multiprocessors = multiprocessors or self.multiprocessors
        if shared_bytes and shared_bytes < self.shared_per_block:
            lesser.shared_per_block = shared_bytes
            lesser.shared_per_multiprocessor -= self.shared_per_block - shared_bytes
        lesser.has_dependent_launch &= dependent_launch
        return lesser

    def recording(self, used: set[str]) -> "Gpu":
        """The same, but it adds the family of every kernel that is asked for to `used`."""
        recorder = copy.copy(self)
        recorder._used = used
        return recorder

    def kernel(self, name: str) -> Launcher:
        """The launcher of a kernel in the table."""
        if self._used is not None:
            self._used.add(KERNELS[name][0].name)
        return self._launchers.get(name) or self._load(name)

    def _load(self, name: str) -> Launcher:
        family, kernel = KERNELS[name]
        with _lock:
            try:
                if family.name not in self._modules:
                    image = self.plugin.image(family.name, self.capability)
                    self._modules[family.name] = reclaiming(self.device.load_module, image)
                function = reclaiming(self.device.load_function, self._modules[family.name], name)
            except driver.DriverError as error:
                raise load_failure(error, self.plugin, family.name) from error
            return self._launchers.setdefault(name, Launcher(kernel, function, self.device, self.index))


_lock = threading.RLock()
_gpus: dict[int, Gpu | None] = {}
_warned: set[str] = set()


def gpu_for(tensor: Tensor) -> Gpu | None:
    """The GPU whose kernels serve `tensor`, or None where the reference does."""
    return gpu_at(tensor.get_device()) if tensor.is_cuda else None


def gpu_at(index: int, pin: str | None = None) -> Gpu | None:
    """Without a plugin this warns, or raises `PluginError` if `pin` names a setting that demands one."""
    if index not in _gpus or (pin and not _gpus[index]):
        with _lock:
            if not _gpus.get(index):
                _gpus[index] = _open(index, pin)
    return _gpus[index]


def _open(index: int, pin: str | None) -> Gpu | None:
    if torch.version.cuda is None:  # ROCm calls its devices "cuda" too
        return None
    device = driver.Device(index)
    capability = device.capability
    selection = plugins.select(torch.version.cuda, capability, driver.version())
    if selection.plugin is None:
        if selection.pinned:
            raise plugins.PluginError(selection.problem)
        if pin:
            problem = selection.problem.replace(fallback(), "")
            raise plugins.PluginError(f"{pin} rules out the reference path. {problem}")
        if selection.problem not in _warned:
            warnings.warn(selection.problem, plugins.PluginWarning, stacklevel=2)
            _warned.add(selection.problem)
        return None
    return Gpu(index, device, capability, selection.plugin)
