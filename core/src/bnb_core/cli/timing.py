"""Times products as a model runs them: one after another, on weights that no cache holds."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from ..formats.sizes import ceil_div
from ..formats.weight4 import Weight4
from ..functional import quantize_4bit

Calls = Sequence[Callable[[], object]]

# Twice the largest cache. The layers of a tiny model may stay in one, so tiny weights need not fill it.
_ROTATION_BYTES, _MOST_COPIES = 256 << 20, 128


def copies_of(weight_bytes: int) -> int:
    """How many distinct weights of this size keep the caches cold."""
    return max(2, min(ceil_div(_ROTATION_BYTES, weight_bytes), _MOST_COPIES))


def preferred_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, but on the NVIDIA GPUs that only emulate it."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if is_old else torch.bfloat16


def noise(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A GPU's speed depends on the values, so nothing is timed on zeros."""
    return torch.randn(shape, dtype=dtype, device=device)


def weights4(device: torch.device, dtype: torch.dtype, n: int, k: int, blocksize: int = 64) -> list[Weight4]:
    """Copies of a random NF4 weight with nested scales."""
    packed, state = quantize_4bit(
        noise(device, dtype, n, k).mul_(k**-0.5), blocksize=blocksize, quant_type="nf4", compress_statistics=True
    )
    weight = state.weight(packed)
    codes = weight.scales.codes
    assert codes is not None
    return [
        weight._replace(packed=packed.clone(), scales=weight.scales._replace(codes=codes.clone()))
        for _ in range(copies_of(packed.nbytes))
    ]


# torch keeps a GEMM workspace, and cached memory, for every stream that it has seen.
_stream_of = functools.cache(torch.cuda.Stream)


class Graphs:
    """Times work on a GPU by replaying CUDA graphs, so that the host's speed does not count."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _stream_of(device)
        # The graphs keep no results, so they can share their memory. One is kept alive, or the pool would be closed.
        self._keeper: torch.cuda.CUDAGraph | None = None
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[tuple[torch.cuda.CUDAGraph, int]] = []

    def add(self, calls: Calls) -> None:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            calls[0]()
            graph.capture_begin(self._pool)
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
            graph.replay()  # the first one uploads it
        self._graphs.append((graph, len(calls)))
        self._keeper = graph

    def seconds(self, turns: int) -> list[float]:
        """The time of a call in each graph added since the last time.

        They take turns, since clocks drift. The least time counts, since a display or another program takes the GPU for
        milliseconds at a time.
        """
        graphs, self._graphs = self._graphs, []
        events = [torch.cuda.Event(enable_timing=True) for _ in range(turns * len(graphs) + 1)]
        with torch.cuda.stream(self._stream):
            graphs[-1][0].replay()  # lets the host get ahead
            events[0].record()
            for event, (graph, _) in zip(events[1:], itertools.cycle(graphs)):
                graph.replay()
                event.record()
        self._stream.synchronize()
        times = [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]
        return [min(times[at :: len(graphs)]) / calls for at, (_, calls) in enumerate(graphs)]


def wall_seconds(device: torch.device, calls: Calls, turns: int) -> float:
    """The median time of a call on any device, the host's part included."""
    times = []
    calls[0]()
    for _ in range(turns):
        getattr(torch, device.type).synchronize(device)
        start = time.perf_counter()
        for call in calls:
            call()
        getattr(torch, device.type).synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(calls)
