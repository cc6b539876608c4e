"""Binds a launch of the 4-bit product of many tokens."""

from collections.abc import Callable
from types import EllipsisType

import torch
from torch import Tensor

from ....plugins.cuda.table.matmul4 import DEAL
from ....plugins.cuda.table.matmul4_large import FLAG_BYTES, LOW_RANK, RING_OFFSET, SCHEDULE, STAGE
from ..codec import CODEBOOKS
from ..runtime.gpu import TYPE_NAMES, Gpu
from ..runtime.launcher import allocator
from ..runtime.tensor_map import TensorMap
from .bound import GAINS, Launch
from .large_plan import LargePlan
from .plan import Limits, Problem

# Tiles that run at the same time come from a band of this many tiles of tokens.
_BAND = 8
_NO_TERM = bytes(LOW_RANK.size)


def bind(
    gpu: Gpu, limits: Limits, plan: LargePlan, problem: Problem, dtype: torch.dtype, quant_type: str,
    new_result: Callable[[Tensor], Tensor], adds: bool = False, term: bytes | EllipsisType = _NO_TERM,
) -> Launch:  # fmt: skip
    """If it `adds`, which only a transposed one can, the product is added to what its result holds."""
    (m, n, k, _, experts), shape = problem, plan.shape
    layout, slots = plan.lay_out(problem, limits), plan.slots(limits)
    each, extra = divmod(layout.shared_tiles * layout.depth, max(layout.sharers, 1))
    schedule = SCHEDULE.pack(
        slots=slots,
        cluster_shift=plan.paired,
        token_tiles=layout.token_tiles,
        output_tiles=layout.output_tiles,
        band=_BAND,
        depth=layout.depth,
        shared_tiles=layout.shared_tiles,
        stages=DEAL.pack(each=each, extra=extra),
        adds=adds,
    )
    launch = gpu.kernel(plan.kernel(TYPE_NAMES[dtype])).bind(
        (layout.workers << plan.paired, 1, 1),
        shape.threads,
        RING_OFFSET + slots * shape.slot_bytes,
        gpu.has_dependent_launch,
        plan.paired,
        x=...,
        packed=...,
        weight=...,
        starts=...,
        out=...,
        handovers=... if layout.sharers else 0,
        m=m,
        n=n,
        k=k,
        experts=experts,
        codebook=CODEBOOKS[quant_type],
        gain=GAINS[quant_type],
        schedule=schedule,
        term=term,
    )
    x_map = TensorMap(gpu.device, m, 2 * (n if shape.transposed else k), 2 * STAGE, shape.tokens >> plan.paired, 1)
    box = (shape.outputs // 2, STAGE) if shape.transposed else (STAGE // 2, shape.outputs)
    packed_map = TensorMap(gpu.device, experts * n, k // 2, *box, 1)
    size = (layout.sharers << plan.paired) * (4 * shape.tokens * shape.outputs + 4 * shape.groups * FLAG_BYTES)
    new_handovers = allocator(gpu.index, torch.uint8, size) if size else None
    return Launch(new_result, launch, x_map, packed_map, new_handovers=new_handovers)
