"""Replays a compiled block's forward or backward as a CUDA graph, while its inputs are small and keep their sizes.

A graph reads the weights where they lie. Other inputs are copied in, and results are copied out. So no tensor that a
caller holds is ever overwritten, and all graphs can share one block's worth of working memory.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._torch.inductor import Boxed, copy_all, is_repeatable
from ...backends import backend_on

# A call that takes and returns more than this keeps the GPU busy for longer than the host. With int8 products,
# twice as much does.
MOST_BYTES = 48 << 20
# Sizes must last for this many calls of a block before they are captured.
PATIENCE = 3
# For each compiled graph, over all its blocks and sizes. After that, new sizes are launched kernel by kernel.
MOST_CAPTURES = 1024

_ops = torch.ops.bnb_core
# Our products that never wait for the GPU, and the arguments that hold their weights.
_WEIGHTS = {
    _ops.lora_gemm_4bit.default: (4,),
    _ops.lora_gemm_4bit_transposed.default: (3,),
    _ops.gemm_4bit.default: (1, 3, 7, 8, 9),
    _ops.gemm_4bit_transposed.default: (1, 7, 8, 9, 10),
    _ops.gemm_4bit_int8.default: (1, 7, 8, 9, 10),
}
_lock = threading.Lock()
# The graphs that exist on each device, with the stream that captured them.
_graphs: dict[torch.device, weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, torch.cuda.Stream]] = defaultdict(
    weakref.WeakKeyDictionary
)


class Replays:
    """Those of one family of blocks."""

    def __init__(self) -> None:
        self.made: list[Replayed] = []
        # Why the last graph that was compiled is never replayed.
        self.obstacle: str | None = None

    @property
    def count(self) -> int:
        return sum(each.replayed for each in self.made)

    def wrapping(self, graph: fx.Graph, is_backward: bool) -> Callable[[Boxed], Boxed] | None:
        """For `compile_by_inductor`."""
        inputs = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        if not any(getattr(node.meta.get("val"), "is_cuda", False) for node in inputs):
            return None
        unfit = [node for node in graph.nodes if not (node.target in _WEIGHTS or is_repeatable(node))]
        self.obstacle = f"{unfit[0].name} is random, or may need the host" if unfit else None
        if unfit:
            return None
        weights: set[fx.Node] = set()
        for node in graph.nodes:
            fx.node.map_arg(
                [arg for at, arg in enumerate(node.args) if at in _WEIGHTS.get(node.target, ())], weights.add
            )
        results: Any = graph.output_node().args[0]
        passed = {at: inputs[node] for at, node in enumerate(results) if node in inputs}

        places = {inputs[node] for node in weights if node in inputs}
        most_bytes = MOST_BYTES * (2 if any(map(_may_round, graph.nodes)) else 1)

        def wrap(run: Boxed) -> Boxed:
            self.made.append(Replayed(run, places, passed, is_backward, most_bytes))
            return self.made[-1]

        return wrap


def _may_round(node: Any) -> bool:
    if node.target in (_ops.lora_gemm_4bit.default, _ops.lora_gemm_4bit_transposed.default):
        return bool(node.args[-1][-1])  # the last number of `flat_weight`
    return node.target is _ops.gemm_4bit_int8.default


class _Buffers:
    """Copies of some items of a list."""

    def __init__(self, values: Sequence[Any], places: Sequence[int]) -> None:
        self._groups: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for at in places:
            self._groups[values[at].dtype][at] = _like(values[at])

    def fill_from(self, values: Sequence[Any]) -> None:
        for group in self._groups.values():
            copy_all([*group.values()], [values[at] for at in group])

    def put_in(self, values: list[Any]) -> list[Any]:
        for group in self._groups.values():
            for at, buffer in group.items():
                values[at] = buffer
        return values

    def copy_to(self, values: list[Any]) -> None:
        for group in self._groups.values():
            for at, buffer in group.items():
                values[at] = _like(buffer)
            copy_all([values[at] for at in group], [*group.values()])


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


class _Captures:
    """The graphs for one set of sizes, by the addresses of their weights."""

    def __init__(self, inputs: _Buffers, outputs: _Buffers, results: Sequence[Any]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.numbers = [None if isinstance(each, Tensor) else each for each in results]
        self.graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}


class Replayed:
    """`weights` are places of inputs, and `passed` has the input's place for each result that is an input."""

    def __init__(
        self, run: Boxed, weights: set[int], passed: dict[int, int], is_backward: bool, most_bytes: int
    ) -> None:
        self._fits = functools.partial(_fits, most_bytes)
        self._run, self._weights, self._passed, self._is_backward = run, weights, passed, is_backward
        self._places: tuple[list[int], list[int], list[int]] | None = None
        self._last_sizes: object = None
        self._sightings: Counter[tuple[int, ...]] = Counter()
        self._captures: dict[object, _Captures] = {}
        self.captured = self.replayed = 0

    def _sort(self, inputs: list[Any]) -> tuple[list[int], list[int], list[int]]:
        """The places of what is read where it lies, of what is copied, and of numbers."""
        tensors = {at for at, each in enumerate(inputs) if isinstance(each, Tensor)}
        held = self._weights | {at for at in tensors if isinstance(inputs[at], nn.Parameter)}
        self._places = sorted(held), sorted(tensors - held), sorted({*range(len(inputs))} - tensors)
        return self._places

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        held, copied, numbers = self._places or self._sort(inputs)
        if not (held and inputs[held[0]].is_cuda and _is_plain_stream(device := inputs[held[0]].device)):
            return self._run(inputs)
        backend = backend_on(device)
        sizes = backend, [inputs[at] for at in numbers], [(inputs[at].shape, inputs[at].stride()) for at in copied]
        addresses = tuple([inputs[at].data_ptr() for at in held])
        with _lock:
            if sizes != self._last_sizes:
                self._last_sizes, self._sightings = sizes, Counter()
            captures = self._captures.get(key := (backend, *sizes[1], *sizes[2]))
            if captures and (graph := captures.graphs.get(addresses)):
                return self._replay(graph, captures, inputs)
            if self.captured < MOST_CAPTURES and backend.name == "cuda" and len(self._sightings) < MOST_CAPTURES:
                self._sightings[addresses] += 1
                if self._sightings[addresses] == PATIENCE and self._fits([inputs[at] for at in copied], device):
                    return self._run_and_capture(inputs, copied, key, addresses, device)
        return self._run(inputs)

    def _replay(self, graph: torch.cuda.CUDAGraph, captures: _Captures, inputs: list[Any]) -> list[Any]:
        captures.inputs.fill_from(inputs)
        graph.replay()
        results = captures.numbers.copy()
        captures.outputs.copy_to(results)
        for at, source in self._passed.items():
            results[at] = inputs[source]
        inputs.clear()
        self.replayed += 1
        return results

    def _run_and_capture(
        self, inputs: list[Any], copied: list[int], key: object, addresses: tuple[int, ...], device: torch.device
    ) -> Sequence[Any]:
        given = inputs.copy()
        results = self._run(inputs)
        new = [at for at, each in enumerate(results) if isinstance(each, Tensor) and at not in self._passed]
        # torch rebuilds a forward's views from their offsets, which a copy would not have.
        has_views = not self._is_backward and any(results[at].storage_offset() for at in new)
        if has_views or not self._fits([given[at] for at in copied] + [results[at] for at in new], device):
            return results
        if key not in self._captures:  # these replace the graphs of other sizes
            self._captures = {key: _Captures(_Buffers(given, copied), _Buffers(results, new), results)}
        captures = self._captures[key]
        run = functools.partial(self._run, captures.inputs.put_in(given))
        captures.graphs[addresses] = _capture(lambda: captures.outputs.fill_from(run()), device)
        self.captured += 1
        return results


def _is_plain_stream(device: torch.device) -> bool:
    """Graphs share memory, so they must run in turn. Nor is the default stream ever being captured."""
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _fits(most_bytes: int, tensors: list[Tensor], device: torch.device) -> bool:
    """Whether they can be copied, and quickly. No element of an expanded tensor can be written alone."""
    expanded = any(n > 1 and not step for each in tensors for n, step in zip(each.shape, each.stride(), strict=True))
    elsewhere = any(each.device != device for each in tensors)
    return not (expanded or elsewhere) and sum(each.nbytes for each in tensors) <= most_bytes


def _capture(work: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would wait for the GPU, and empty the allocator's cache, for each block."""
    graph = torch.cuda.CUDAGraph()
    other, stream = next(iter(_graphs[device].items()), None) or (None, torch.cuda.Stream(device))
    with torch.cuda.stream(stream):
        graph.capture_begin(None if other is None else other.pool(), capture_error_mode="thread_local")
        try:
            work()
        except RuntimeError as error:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            if isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise RuntimeError("A block cannot be a CUDA graph; pass cuda_graphs=False to bnb_core.optimize") from error
        graph.capture_end()
    _graphs[device][graph] = stream
    return graph
