"""Launches the transposed 4-bit product x·W, which carries a gradient back, straight from the packed weight."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Literal

import torch
from torch import Tensor

from ....formats.sizes import ceil_div
from ....formats.weight4 import Epilogue, Weight4
from ....plugins.cuda.table.matmul4 import DEAL
from ....plugins.cuda.table.matmul4_large import STAGE, TRANSPOSED_COLUMNS, TRANSPOSED_THREADS
from ...backend import Product
from ..codec import CODEBOOKS
from ..runtime.gpu import LENGTHS_KEPT, SHAPES_KEPT, TYPE_NAMES, Gpu
from ..runtime.launcher import allocator
from . import large_cost, large_launch, transposed_plan
from .bound import GAINS, Launch, bind_sum, product_of
from .large_plan import LargePlan, token_tiles
from .launch import Forced, Form, check_forced, limits_of
from .transposed_plan import TransposedPlan

# A way to run a product: by either kernel, or by dequantizing for torch's GEMM.
Candidate = TransposedPlan | LargePlan | Literal["gemm"]

# Up to this many tokens for an expert, the kernel for few tokens beats Hopper's for many. So does any one tile of it,
# for a weight that is too small for the other to spread over the GPU.
_MOST_FEW_TOKENS, _MOST_FEW_WEIGHTS = 32, 1 << 24
# Up to this many, it beats dequantizing.
_MOST_PORTABLE_TOKENS = 128
# Dequantizing takes memory just when a training step has least to spare, so it must be this much faster.
_WORTH_OF_MEMORY = 1.03
_log = logging.getLogger("bnb_core")


class TransposedLauncher:
    """The transposed 4-bit products of one backend."""

    def __init__(self, gpu: Gpu, forced: Forced = None) -> None:
        self.gpu, self.limits = gpu, limits_of(gpu)
        self._forced: Candidate | None = None
        if (
            forced == "gemm"
            or isinstance(forced, TransposedPlan)
            or (isinstance(forced, LargePlan) and forced.transposed)
        ):
            self._forced = forced
        self._launches = lru_cache(SHAPES_KEPT)(self._launches_of)

    def prepare(
        self, dtype: torch.dtype, weight: Weight4, epilogue: Epilogue | None, inherited: Product
    ) -> Callable[..., Tensor]:
        """A `Product`. `inherited` serves where no kernel does."""
        return product_of(self._launches(Form.of(dtype, weight), False), weight, epilogue, inherited)

    def add(self, x: Tensor, weight: Weight4, total: Tensor) -> bool:
        """Add x·W to `total`, unless no kernel serves. Returns whether one did."""
        if (x.data_ptr() | total.data_ptr()) % 16 or not (x.is_contiguous() and total.is_contiguous()):
            return False
        product = product_of(self._launches(Form.of(x.dtype, weight), True), weight, None, lambda *_: x)
        return product(x, weight, None, None, total) is total

    def candidates(self, form: Form, m: int) -> Iterator[Candidate]:
        """Every way to multiply `m` aligned rows by a weight."""
        yield from large_cost.ranked(form.problem(m), self.limits, True)
        yield from transposed_plan.candidates(form.problem(m), self.limits)
        yield "gemm"

    def choose(self, form: Form, m: int, aligned: bool = True, adds: bool = False) -> Candidate:
        """For `m` rows of input, which start at a multiple of 16 bytes if `aligned`. Only a large plan `adds`."""
        if isinstance(self._forced, (TransposedPlan, LargePlan)):
            check_forced(self._forced, form, m, aligned, self.limits)
            return "gemm" if adds and isinstance(self._forced, TransposedPlan) else self._forced
        if self._forced or not (aligned and form.granule):
            return "gemm"
        problem = form.problem(m)
        few = transposed_plan.default(problem, self.limits)
        has_few = not adds and few.serves(problem, self.limits)
        is_small = m <= few.tokens and form.n * form.k <= _MOST_FEW_WEIGHTS
        if has_few and (few.tokens <= _MOST_FEW_TOKENS or is_small):
            return few
        # Dequantizing a stack waits for the host, and an explicit codebook is decoded slowly.
        by_gemm = math.inf if form.experts > 1 or form.has_codebook else large_cost.by_gemm(problem, self.limits)
        if large := large_cost.quickest(problem, self.limits, True, by_gemm * _WORTH_OF_MEMORY):
            return large
        return few if has_few and (m <= _MOST_PORTABLE_TOKENS or by_gemm == math.inf) else "gemm"

    def _launches_of(self, form: Form, adds: bool) -> Callable[[torch.Size, bool], Launch]:
        return lru_cache(LENGTHS_KEPT)(partial(self._bind, form, adds))

    def _bind(self, form: Form, adds: bool, x_shape: torch.Size, aligned: bool) -> Launch:
        gpu, (dtype, experts, n, k, _, quant_type, _) = self.gpu, form
        new_result, m = allocator(gpu.index, dtype, *x_shape[:-1], k), math.prod(x_shape[:-1])
        plan = self.choose(form, m, aligned, adds) if m else "gemm"
        _log.debug("New transposed plan for %d rows by a 4-bit weight of %d by %d: %s", m, n, k, plan)
        if isinstance(plan, str):
            return Launch(new_result)
        problem = form.problem(m)
        if isinstance(plan, LargePlan):
            return large_launch.bind(gpu, self.limits, plan, problem, dtype, quant_type, new_result, adds)

        each, extra = divmod(ceil_div(n, STAGE), plan.splits)
        bind = partial(
            gpu.kernel(plan.kernel(TYPE_NAMES[dtype])).bind,
            (token_tiles(problem, plan.tokens), ceil_div(k, TRANSPOSED_COLUMNS), plan.splits),
            TRANSPOSED_THREADS,
            plan.shared_bytes,
            gpu.has_dependent_launch,
            x=...,
            packed=...,
            weight=...,
            starts=...,
            m=m,
            n=n,
            k=k,
            experts=experts,
            codebook=CODEBOOKS[quant_type],
            gain=GAINS[quant_type],
            stages=DEAL.pack(each=each, extra=extra),
        )
        if plan.splits == 1:
            return Launch(new_result, bind(out=..., partials=0))
        return Launch(new_result, bind(out=0, partials=...), None, None, *bind_sum(gpu, dtype, plan.splits, m, k))
