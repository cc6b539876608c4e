"""A stand-in for the CUDA driver's library, with its rules about contexts, launches and tensor maps."""

import ctypes
import struct
import threading
from dataclasses import dataclass, replace
from typing import NamedTuple

from bnb_core.plugins.cuda.table import KERNELS

INVALID_VALUE, INVALID_CONTEXT = 1, 201
# The most shared memory of a CTA, in KiB. A multiprocessor has one more.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}
MULTIPROCESSORS = 132


class Map(NamedTuple):
    """What this driver keeps in a tensor map."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    @classmethod
    def read(cls, data):
        words = struct.unpack_from("10Q", data)
        return cls(words[0], words[1:4], words[4:6], words[6:9], words[9])


def _decode(param, value):
    if param.struct and param.count:
        one, size = replace(param, count=None), param.struct.size
        return [_decode(one, value[at : at + size]) for at in range(0, len(value), size)]
    if param.struct:
        fields = param.struct.unpack(value)
        return {field.name: _decode(field, fields[field.name]) for field in param.struct.fields}
    return Map.read(value) if param.type == "TensorMap" else value


@dataclass
class Launch:
    kernel: str
    context: int
    geometry: tuple[int, ...]
    stream: int
    attributes: int
    arguments: dict  # by name. A struct is a dict too, and a tensor map a `Map`.


class MockDriver:
    """Device i has the context i + 1. `refusals` gives the status that a function returns in place of working."""

    def __init__(self):
        self.version = 12080
        self.capabilities = [90]
        self.refusals = {}
        self.images = []
        self.launches = []
        self.maps_encoded = 0
        self._kernels = []
        self._thread = threading.local()

    @property
    def contexts(self):
        """This thread's stack of contexts."""
        return self._thread.__dict__.setdefault("stack", [])

    def __getattr__(self, name):
        handler = object.__getattribute__(self, f"_{name}")
        return lambda *args: self.refusals.get(name) or handler(*args) or 0

    def _cuInit(self, flags):
        pass

    def _cuGetErrorName(self, status, out):
        out._obj.value = b"CUDA_ERROR_MOCK"

    def _cuGetErrorString(self, status, out):
        out._obj.value = b"refused"

    def _cuDriverGetVersion(self, out):
        out._obj.value = self.version

    def _cuDeviceGetCount(self, out):
        out._obj.value = len(self.capabilities)

    def _cuDeviceGet(self, out, index):
        out._obj.value = index

    def _cuDeviceGetName(self, out, length, device):
        out.value = b"Mock GPU"

    def _cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = divmod(self.capabilities[device], 10)
        shared = self._shared_bytes(device)
        out._obj.value = {16: MULTIPROCESSORS, 75: major, 76: minor, 81: shared + 1024, 97: shared}.get(attribute, 1024)

    def _shared_bytes(self, device):
        return SHARED_KIB.get(self.capabilities[device], 64) << 10

    def _cuDevicePrimaryCtxRetain(self, out, device):
        out._obj.value = device + 1

    def _cuCtxGetCurrent(self, out):
        out._obj.value = self.contexts[-1] if self.contexts else None

    def _cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context.value]

    def _cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def _cuCtxPopCurrent_v2(self, out):
        out._obj.value = self.contexts.pop()

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        pass

    def _cuModuleLoadData(self, out, image):
        if not self.contexts:
            return INVALID_CONTEXT
        self.images.append(image)
        out._obj.value = len(self.images)

    def _cuModuleGetFunction(self, out, module, name):
        self._kernels.append(name.decode())
        out._obj.value = len(self._kernels)

    def _cuFuncGetAttribute(self, out, attribute, function):
        out._obj.value = 0

    def _cuFuncSetAttribute(self, function, attribute, value):
        pass

    def _cuTensorMapEncodeTiled(self, out, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, *_):
        if not self.contexts:
            return INVALID_CONTEXT
        misaligned = ctypes.addressof(out) % 64 or any(each % 16 for each in (address.value, *strides))
        if misaligned or not all(sizes) or not all(0 < each <= 256 for each in box):
            return INVALID_VALUE
        self.maps_encoded += 1
        struct.pack_into("10Q", out, 0, address.value, *sizes, *strides, *box, swizzle)

    def _cuTensorMapReplaceAddress(self, out, address):
        if not self.contexts:
            return INVALID_CONTEXT
        if ctypes.addressof(out) % 64 or address.value % 16:
            return INVALID_VALUE
        struct.pack_into("Q", out, 0, address.value)

    def _cuLaunchKernelEx(self, config, function, parameters, extra):
        *geometry, stream, _, attributes = struct.unpack_from("@7IQQI", config)
        return self._launch(function, geometry, stream, attributes, parameters)

    def _cuLaunchKernel(self, function, *args):
        *geometry, stream, parameters, _ = args
        return self._launch(function, geometry, stream.value, 0, parameters)

    def _launch(self, function, geometry, stream, attributes, parameters):
        if not self.contexts:
            return INVALID_CONTEXT
        kernel = KERNELS[self._kernels[function.value - 1]][1]
        *extents, shared_bytes = geometry
        too_large = max(extents[1:3]) > 65535 or extents[3] > kernel.max_threads
        if not all(extents) or too_large or shared_bytes > self._shared_bytes(self.contexts[-1] - 1):
            return INVALID_VALUE
        arguments = {}
        for param, address in zip(kernel.params, parameters, strict=True):
            (value,) = struct.unpack(param.struct_code, ctypes.string_at(address, struct.calcsize(param.struct_code)))
            arguments[param.name] = _decode(param, value)
        self.launches.append(Launch(kernel.name, self.contexts[-1], tuple(geometry), stream, attributes, arguments))
