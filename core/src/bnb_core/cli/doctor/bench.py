"""`doctor --bench`: how fast the quantized products are beside torch's 16-bit one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend, backend_on
from ...formats.weight4 import Weight4
from ...formats.weight8 import Weight8
from ..timing import Calls, Graphs, copies_of, noise, preferred_dtype, wall_seconds, weights4

# Layers of an 8B model. A CPU gets less to do, since its 16-bit product can take a second.
SHAPES = {"cpu": [(4096, 4096)], "gpu": [(4096, 4096), (14336, 4096)]}
ROWS = {"cpu": [1, 16, 64], "gpu": [1, 16, 128, 2048]}
_TURNS = 3


def bench(device: str) -> dict[str, Any]:
    """The `dtype`, the `clock`, and for each shape and number of rows the microseconds of each product."""
    where = torch.empty(0, device=device).device
    backend, dtype, kind = backend_on(where), preferred_dtype(where), "cpu" if where.type == "cpu" else "gpu"
    is_capturable = where.type == "cuda" and backend.name != Backend.name
    graphs, rows = Graphs(where) if is_capturable else None, []
    for n, k in SHAPES[kind]:
        dense = [noise(where, dtype, n, k)]
        dense += [dense[0].clone() for _ in range(copies_of(dense[0].nbytes) - 1)]
        codes, scales, _ = backend.quantize_rows(dense[0], 0.0)
        fours, eights = weights4(where, dtype, n, k), [Weight8(codes.clone(), scales) for _ in range(copies_of(n * k))]
        for m in ROWS[kind]:
            entrants = _products(backend, noise(where, dtype, m, k), dense, fours, eights)
            times = _by_graphs(graphs, entrants) if graphs else [wall_seconds(where, e, _TURNS) for e in entrants]
            microseconds = {name: 1e6 * time for name, time in zip(("dense", "nf4", "int8"), times, strict=True)}
            rows.append({"n": n, "k": k, "m": m, **microseconds})
    return {"dtype": str(dtype).removeprefix("torch."), "clock": "GPU" if graphs else "wall", "rows": rows}


def _products(
    backend: Backend, x: Tensor, dense: list[Tensor], fours: list[Weight4], eights: list[Weight8]
) -> Iterator[Calls]:
    yield [partial(torch.nn.functional.linear, x, weight) for weight in dense]
    yield [partial(backend.prepare_matmul4(x, weight), x, weight, None, None) for weight in fours]
    yield [partial(backend.prepare_int8(x, weight, None, 6.0), x, weight, None) for weight in eights]


def _by_graphs(graphs: Graphs, entrants: Iterator[Calls]) -> list[float]:
    for calls in entrants:
        graphs.add([*calls] * 2)
    return graphs.seconds(_TURNS)
