"""Launches up to three 4-bit layers that read one input of few rows, with their adapters and residuals, at once."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....formats.projection import Projection
from ....formats.sizes import ceil_div
from ....plugins.cuda.table.decoding import DOWN, DOWN_THREADS, DOWN_TOKENS, JOINED, MOST_PARTS, PART
from ....plugins.cuda.table.matmul4 import DEAL, TMA
from ..codec import CODEBOOKS, pack_bias
from ..runtime.gpu import SHAPES_KEPT, TYPE_NAMES, Gpu
from ..runtime.launcher import address, allocator
from ..runtime.tensor_map import TensorMap
from .cost import estimates
from .launch import GAINS, Form, limits_of, pack_weight
from .plan import FUNCTIONS, ROW_TILE, TOKENS, Limits, Plan, Problem, lay_out

_MOST_TOKENS = 32
_GRANULE = 64
_NEVER = (1 << 31) - 1
_pack_part = PART.packer(
    "weight", "out", "residual", "up", "rank", "first_rank", "scaling", "n", "first_group", "row_tiles"
)
_pack_down = DOWN.packer("matrix", "first_rank")
_NO_PART, _NO_DOWN = _pack_part(b"", 0, 0, b"", 0, 0, 0, 0, _NEVER, b""), _pack_down(b"", _NEVER)


def plan_for(m: int, rows: Sequence[int], k: int, limits: Limits) -> Plan | None:
    """A plan for layers of so many `rows` laid end to end, with room for each to start a CTA of its own."""
    n = sum(ROW_TILE * ceil_div(each, ROW_TILE) for each in rows)
    while True:
        problems = [Problem(m, n, k, _GRANULE)]
        found = lay_out(problems, limits, {})
        fits = np.flatnonzero((FUNCTIONS[found.tiling] == TMA) & (TOKENS[found.tiling] >= m) & (found.splits == 1))
        if not len(fits):
            return None
        plan = found.plan(fits[estimates(found, problems, limits)[fits].argmin()], n, k)
        groups = sum(ceil_div(each, plan.rows) for each in rows)
        if ceil_div(groups, limits.multiprocessors) <= ceil_div(plan.groups, limits.multiprocessors):
            return plan
        n += plan.rows


class _Launch(NamedTuple):
    multiply: Callable[..., None]
    x_map: TensorMap
    # For each layer: the map of its weight, its first group of rows, and how its rows are dealt.
    parts: list[tuple[TensorMap, int, bytes]]


class JoinedLauncher:
    """The joined products of one backend."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._launch = gpu, lru_cache(SHAPES_KEPT)(self._bind)

    def project(self, x: Tensor, layers: Sequence[Projection]) -> list[Tensor] | None:
        """None if the kernel does not serve all these layers."""
        m = math.prod(x.shape[:-1])
        if JOINED not in self._gpu.families or m > _MOST_TOKENS or x.data_ptr() % 16:
            return None
        if any(layer.down is not None and (layer.down.data_ptr() % 16 or not len(layer.down)) for layer in layers):
            return None
        chunks = [layers[first : first + MOST_PARTS] for first in range(0, len(layers), MOST_PARTS)]
        launches = [self._launch(m, *(Form.of(x.dtype, layer.weight) for layer in chunk)) for chunk in chunks]
        if None in launches:
            return None
        return [
            y for launch, chunk in zip(launches, chunks, strict=True) if launch for y in self._run(launch, x, chunk)
        ]

    def _bind(self, m: int, *forms: Form) -> _Launch | None:
        gpu, (dtype, _, _, k, _, quant_type, _) = self._gpu, forms[0]
        if any((form.granule, form.quant_type, form.has_codebook) != (_GRANULE, quant_type, False) for form in forms):
            return None
        if (plan := plan_for(m, [form.n for form in forms], k, limits_of(gpu))) is None:
            return None
        parts, first_group = [], 0
        for form in forms:
            groups = ceil_div(form.n, plan.rows)
            each, extra = divmod(ceil_div(form.n, ROW_TILE), groups)
            packed_map = TensorMap(gpu.device, form.n, k // 2, 64, plan.rows, plan.k_warps)
            parts.append((packed_map, first_group, DEAL.pack(each=each, extra=extra)))
            first_group += groups
        multiply = gpu.kernel(f"{JOINED}_{TYPE_NAMES[dtype]}_{plan.tiling.tokens}_{plan.tiling.warp_rows}").bind(
            (1, first_group, 1),
            plan.threads,
            plan.shared_bytes,
            gpu.has_dependent_launch,
            x=...,
            packed0=...,
            packed1=...,
            packed2=...,
            parts=...,
            hidden=...,
            ranks=...,
            m=m,
            k=k,
            codebook=CODEBOOKS[quant_type],
            gain=GAINS[quant_type],
            geometry=plan.geometry,
        )
        return _Launch(multiply, TensorMap(gpu.device, m, 2 * k, 128, plan.stored_tokens, 2 * plan.k_warps), parts)

    def _run(self, launch: _Launch, x: Tensor, layers: Sequence[Projection]) -> list[Tensor]:
        outs, maps, parts, downs, ranks = [], [b""] * MOST_PARTS, [_NO_PART] * MOST_PARTS, [], 0
        for at, (weight, bias, residual, down, up, scaling) in enumerate(layers):
            (packed_map, first_group, row_tiles), n = launch.parts[at], weight.shape[0]
            outs.append(allocator(self._gpu.index, x.dtype, *x.shape[:-1], n)(x))
            maps[at], rank = packed_map.moved_to(weight.packed.data_ptr()), 0 if down is None else len(down)
            operands = pack_weight(weight, bias), outs[at].data_ptr(), address(residual), pack_bias(up)
            parts[at] = _pack_part(*operands, rank, ranks, scaling, n, first_group, row_tiles)
            if rank:
                downs.append(_pack_down(pack_bias(down), ranks))
                ranks += rank
        hidden = self._hidden(x, downs, ranks) if ranks else None
        launch.multiply(launch.x_map.at(x.data_ptr()), *maps, b"".join(parts), address(hidden), ranks)
        return outs

    def _hidden(self, x: Tensor, downs: list[bytes], ranks: int) -> Tensor:
        gpu, m = self._gpu, math.prod(x.shape[:-1])
        hidden, tokens = allocator(gpu.index, torch.float32, m, ranks)(x), DOWN_TOKENS[m > 2]
        gpu.kernel(f"lora_down_{TYPE_NAMES[x.dtype]}_{tokens}").bind(
            (ranks, ceil_div(m, tokens), 1),
            DOWN_THREADS,
            0,
            gpu.has_dependent_launch,
            x=x.data_ptr(),
            downs=b"".join(downs) + _NO_DOWN * (MOST_PARTS - len(downs)),
            hidden=hidden.data_ptr(),
            m=m,
            k=x.shape[-1],
        )()
        return hidden
