"""The CUDA driver API, through ctypes."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p

# CUdevice_attribute
MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
# CUfunction_attribute
_STATIC_SHARED_BYTES = 1
_MAX_DYNAMIC_SHARED_BYTES = 8
# CUstreamCaptureMode
CAPTURE_RELAXED = 2


class DriverError(RuntimeError):
    """A driver call failed. `status` is its CUresult."""

    def __init__(self, call: str, status: int) -> None:
        super().__init__(call, status)
        self.call = call
        self.status = status

    def __str__(self) -> str:
        name, text = c_char_p(), c_char_p()
        library().cuGetErrorName(self.status, byref(name))
        library().cuGetErrorString(self.status, byref(text))
        described = f"{name.value.decode()}: {text.value.decode()}" if name.value and text.value else "unknown error"
        return f"{self.call} failed with status {self.status} ({described})"


@functools.cache
def library() -> ctypes.CDLL:
    """The driver's library. Raises `OSError` where there is no driver."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *args: object) -> None:
    """Call a driver function. Arguments wider than an int must be ctypes values."""
    status = getattr(library(), name)(*args)
    if status:
        raise DriverError(name, status)


def _query(name: str, *args: object) -> int:
    value = c_int()
    call(name, byref(value), *args)
    return value.value


def _handle(name: str, *args: object) -> c_void_p:
    handle = c_void_p()
    call(name, byref(handle), *args)
    return handle


def version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports. Does not initialise CUDA."""
    number = _query("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def device_count() -> int:
    call("cuInit", 0)
    return _query("cuDeviceGetCount")


class Device:
    """A GPU and its primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        call("cuInit", 0)
        self._device = _query("cuDeviceGet", index)

    def attribute(self, attribute: int) -> int:
        return _query("cuDeviceGetAttribute", attribute, self._device)

    @property
    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode(errors="replace")

    @property
    def capability(self) -> int:
        """The compute capability as one number, such as 90."""
        return 10 * self.attribute(_COMPUTE_CAPABILITY_MAJOR) + self.attribute(_COMPUTE_CAPABILITY_MINOR)

    @functools.cached_property
    def _context(self) -> c_void_p:
        return _handle("cuDevicePrimaryCtxRetain", self._device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current in this thread, and then put back what was."""
        call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _handle("cuCtxPopCurrent_v2")

    def adopt_thread(self) -> None:
        """Give this thread the device's context if it has none, as a fresh thread does not."""
        if not _handle("cuCtxGetCurrent").value:
            call("cuCtxSetCurrent", self._context)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        # Loading allocates, which a graph capture forbids unless the thread relaxes its mode.
        mode = c_int(CAPTURE_RELAXED)
        with self.current():
            call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def load_module(self, image: bytes) -> c_void_p:
        """Load a cubin, a fatbin or PTX. It stays loaded for the life of the process."""
        with self._loading():
            return _handle("cuModuleLoadData", image)

    def load_function(self, module: c_void_p, name: str) -> c_void_p:
        """Find a kernel, and allow it all the shared memory that the device has."""
        with self._loading():
            function = _handle("cuModuleGetFunction", module, name.encode())
            static = _query("cuFuncGetAttribute", _STATIC_SHARED_BYTES, function)
            dynamic = self.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - static
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, dynamic)
            return function
