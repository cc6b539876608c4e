"""A CUDA graph that the driver captures, unknown to torch's random generator.

While one of torch's own is captured, no other thread can draw a random number, and a failed capture may leave the
generator unusable. Here, an operation that would draw one raises instead.
"""

import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Generic, TypeVar

import numpy as np

from ....plugins.cuda import driver

R = TypeVar("R")
# CUgraphEdgeData as one word. A programmatic dependent launch starts when the kernel before it says so, or has started.
_ON_SIGNAL, _ON_START = 0x010001, 0x010002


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
            _start_kernels_earlier(captured)
            driver.call("cuGraphInstantiateWithFlags", byref(self._runnable), captured, c_uint64(0))
        finally:
            if captured:
                driver.library().cuGraphDestroy(captured)
        # The driver lets a launch end first.
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._runnable).atexit = False

    def launch(self) -> None:
        driver.call("cuGraphLaunch", self._runnable, self._stream)


def _start_kernels_earlier(graph: c_void_p) -> None:
    """torch's kernels give no signal before they end, so one of ours that follows could prepare nothing meanwhile."""
    if driver.version() < (12, 3):
        return
    count = c_size_t()
    driver.call("cuGraphGetEdges_v2", graph, None, None, None, byref(count))
    sources, targets, kinds = edges = np.zeros((3, count.value), np.uint64)
    if count.value:
        driver.call("cuGraphGetEdges_v2", graph, *(c_void_p(row.ctypes.data) for row in edges), byref(count))
    is_early = kinds == _ON_SIGNAL
    # A kernel that itself starts early must still give its signal, since it may not yet have waited for its own input.
    chosen = np.ascontiguousarray(edges[:, is_early & ~np.isin(sources, targets[is_early])])
    if chosen.size:
        arguments = *(c_void_p(row.ctypes.data) for row in chosen), c_size_t(chosen.shape[1])
        driver.call("cuGraphRemoveDependencies_v2", graph, *arguments)
        chosen[2] = _ON_START
        driver.call("cuGraphAddDependencies_v2", graph, *arguments)
