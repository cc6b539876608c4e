"""Launches a large 4-bit product together with a term of low rank."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ....formats.weight4 import Weight4
from ....plugins.cuda.table.matmul4_large import LOW_RANK
from ..runtime.gpu import LENGTHS_KEPT
from ..runtime.launcher import allocator
from . import large_launch
from .bound import Launch, pack_weight
from .large_plan import LargePlan
from .launch import Form, Matmul4Launcher
from .transposed import TransposedLauncher

# Each 16 of the rank cost a tile about 3%, so above this a GEMM of its own is as quick.
_MOST_RANK = 64
_pack = LOW_RANK.packer("left", "right", "pitch", "rank")


class LowRankLauncher:
    """It serves the products for which the other two choose the kernel for many tokens."""

    def __init__(self, plain: Matmul4Launcher, transposed: TransposedLauncher) -> None:
        self._plain, self._transposed = plain, transposed
        self._launch = lru_cache(8 * LENGTHS_KEPT)(self._bind)

    def multiply(
        self, x: Tensor, weight: Weight4, bias: Tensor | None, left: Tensor, right: Tensor, transposed: bool
    ) -> Tensor | None:
        """As `Backend.adapted_4bit`."""
        rank, (pitch, step) = left.shape[1], left.stride()
        if rank > _MOST_RANK or (rank | pitch) % 4 or step != 1 or left.data_ptr() % 8:
            return None
        if not x.is_contiguous() or x.data_ptr() % 16 or left.dtype is not x.dtype or right.dtype is not x.dtype:
            return None
        if (launch := self._launch(Form.of(x.dtype, weight), x.shape, transposed)) is None:
            return None
        assert launch.multiply and launch.x_map and launch.packed_map  # noqa: PT018
        if right.data_ptr() % 8 or not right.is_contiguous():
            right = right.clone(memory_format=torch.contiguous_format)
        out, handovers = launch.new_result(x), [launch.new_handovers(x)] if launch.new_handovers else []
        launch.multiply(
            launch.x_map.at(x.data_ptr()), launch.packed_map.at(weight.packed.data_ptr()), pack_weight(weight, bias), 0,
            out.data_ptr(), *map(Tensor.data_ptr, handovers), _pack(left.data_ptr(), right.data_ptr(), pitch, rank),
        )  # fmt: skip
        return out

    def _bind(self, form: Form, x_shape: torch.Size, transposed: bool) -> Launch | None:
        gpu, limits, m = self._plain.gpu, self._plain.limits, math.prod(x_shape[:-1])
        if not m * form.n:
            return None
        plan = self._transposed.choose(form, m) if transposed else self._plain.choose(form, m, True).plan
        if not isinstance(plan, LargePlan):
            return None
        new_result = allocator(gpu.index, form.dtype, *x_shape[:-1], form.k if transposed else form.n)
        return large_launch.bind(gpu, limits, plan, form.problem(m), form.dtype, form.quant_type, new_result, term=...)
