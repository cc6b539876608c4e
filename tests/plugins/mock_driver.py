"""A stand-in for the CUDA driver's library, with its rules about contexts."""

import ctypes
import struct
import threading
from dataclasses import dataclass

from bnb_core.plugins.cuda.table import KERNELS

INVALID_CONTEXT = 201


@dataclass
class Launch:
    kernel: str
    context: int
    geometry: tuple[int, ...]
    stream: int
    attributes: int
    arguments: tuple


class MockDriver:
    """Device i has the context i + 1. `refusals` gives the status that a function returns in place of working."""

    def __init__(self):
        self.version = 12080
        self.capabilities = [90]
        self.refusals = {}
        self.images = []
        self.launches = []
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
        out._obj.value = {75: major, 76: minor}.get(attribute, 1024)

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

    def _cuLaunchKernelEx(self, config, function, parameters, extra):
        *geometry, stream, _, attributes = struct.unpack_from("@7IQQI", config)
        return self._launch(function, geometry, stream, attributes, parameters)

    def _cuLaunchKernel(self, function, *args):
        *geometry, stream, parameters, _ = args
        return self._launch(function, geometry, stream.value, 0, parameters)

    def _launch(self, function, geometry, stream, attributes, parameters):
        if not self.contexts:
            return INVALID_CONTEXT
        kernel = self._kernels[function.value - 1]
        codes = [param.struct_code for param in KERNELS[kernel][1].params]
        arguments = tuple(
            struct.unpack(code, ctypes.string_at(address, struct.calcsize(code)))[0]
            for code, address in zip(codes, parameters, strict=True)
        )
        self.launches.append(Launch(kernel, self.contexts[-1], tuple(geometry), stream, attributes, arguments))
