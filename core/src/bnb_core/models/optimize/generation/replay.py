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


class Repeater:
    """Calls the step each time. Its tensors stay where they are, and the caller fills them between calls."""

    runs_ahead = False

    def warm_up(self, step: Step) -> None:
        """Run it once, with whatever must happen before it can be recorded."""
        step()

    def record(self, step: Step) -> None:
        self._step = step

    def start(self) -> None:
        self._result = self._step()

    def wait(self) -> None:
        """Order the caller's later work after the step."""

    def result(self) -> Tensor:
        return self._result

    def close(self) -> None:
        vars(self).clear()


class _Lane:
    """A stream, and the memory in which its graphs work, one after another."""

    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self.stream, self.pool = torch.cuda.Stream(), torch.cuda.MemPool()


# Calls of `generate` that run at once each take one.
_idle: dict[torch.device, list[_Lane]] = defaultdict(list)


class _Graph(Repeater):
    runs_ahead = True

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
        torch.cuda.current_stream(self._device).wait_stream(self._lane.stream)

    def result(self) -> Tensor:
        return self._graph.result.clone()

    def close(self) -> None:
        self.wait()
        _idle[self._device].append(self._lane)
        super().close()


def can_capture(device: torch.device) -> bool:
    return HAS_MEMORY_POOLS and backend_on(device).name == "cuda"


def repeater_on(device: torch.device, cuda_graphs: bool) -> Repeater:
    return _Graph(device) if cuda_graphs and can_capture(device) else Repeater()
