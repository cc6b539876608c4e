"""A CUDA graph that the driver captures, unknown to torch's random generator.

While one of torch's own is captured, no other thread can draw a random number, and a failed capture may leave the
generator unusable. Here, an operation that would draw one raises instead.
"""

import weakref
from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p
from typing import Generic, TypeVar

from ....plugins.cuda import driver

R = TypeVar("R")


class Graph(Generic[R]):
    """What `work` launches on `stream`, which must be current. The caller keeps all of its memory alive."""

    def __init__(self, stream: int, work: Callable[[], R]) -> None:
        self._stream, self._runnable, captured = c_void_p(stream), c_void_p(), c_void_p()
        driver.call("cuStreamBeginCapture_v2", self._stream, driver.CAPTURE_RELAXED)
        try:
            try:
                self.result = work()
            finally:
                status = driver.library().cuStreamEndCapture(self._stream, byref(captured))
            if status:
                raise driver.DriverError("cuStreamEndCapture", status)
            driver.call("cuGraphInstantiateWithFlags", byref(self._runnable), captured, c_uint64(0))
        finally:
            if captured:
                driver.library().cuGraphDestroy(captured)
        # The driver lets a launch end first.
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._runnable).atexit = False

    def launch(self) -> None:
        driver.call("cuGraphLaunch", self._runnable, self._stream)
