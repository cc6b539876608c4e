"""Runs a decoding step again and again, as a CUDA graph on a stream of its own.

The caller's stream then stays free, so the host can wait for one token while the GPU works on the next.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ...._torch.versions import HAS_MEMORY_POOLS
from ....backends import backend_on
from ....backends.cuda.runtime.graph import Graph

Step = Callable[[], Tensor]


class _Lane:
    """A stream, and the memory in which its graphs work, one after another."""

    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self.stream, self.pool = torch.cuda.Stream(), torch.cuda.MemPool()


# Calls of `generate` that run at once each take one.
_idle: dict[torch.device, list[_Lane]] = defaultdict(list)


class Replayer:
    """The step's tensors stay where they are, and the caller fills them between launches."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        try:
            self._lane = _idle[device].pop()
        except IndexError:
            self._lane = _Lane(device)

    def _behind_caller(self) -> contextlib.AbstractContextManager[object]:
        self._lane.stream.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(self._lane.stream)

    def warm_up(self, step: Step) -> None:
        """Run it once, with whatever must happen before it can be recorded."""
        try:
            with self._behind_caller():
                step()
        finally:
            self.wait()

    def record(self, step: Step) -> None:
        with self._behind_caller(), torch.cuda.use_mem_pool(self._lane.pool, self._device):
            self._graph = Graph(self._lane.stream.cuda_stream, step)

    def start(self) -> None:
        with self._behind_caller():
            self._graph.launch()

    def wait(self) -> None:
        """Order the caller's later work after the step."""
        torch.cuda.current_stream(self._device).wait_stream(self._lane.stream)

    def result(self) -> Tensor:
        return self._graph.result.clone()

    def close(self) -> None:
        self.wait()
        _idle[self._device].append(self._lane)
        vars(self).clear()


def can_capture(device: torch.device) -> bool:
    return HAS_MEMORY_POOLS and backend_on(device).name == "cuda"
