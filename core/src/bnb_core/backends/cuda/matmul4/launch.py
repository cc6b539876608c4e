"""Launches the product of activations and 4-bit weights.

Launches are planned and bound for a shape, and shared by all its layers. A layer's product adds only addresses.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ....formats.sizes import ceil_div
from ....formats.weight4 import Epilogue, Weight4
from ....plugins.cuda.table.matmul4 import GENERAL_THREADS, GENERAL_TOKENS, HOPPER, TURING
from ...backend import Product
from ..codec import CODEBOOKS, dequantize_4bit
from ..runtime.gpu import LENGTHS_KEPT, SHAPES_KEPT, TYPE_NAMES, Gpu
from ..runtime.launcher import allocator
from ..runtime.tensor_map import TensorMap
from . import large_cost, large_launch
from .bound import GAINS as GAINS
from .bound import Launch, bind_sum, product_of
from .bound import pack_weight as pack_weight
from .cost import by_estimate
from .large_plan import LargePlan, token_tiles
from .plan import Limits, Plan, Problem
from .planner import Planner
from .transposed_plan import TransposedPlan
from .tuned import Candidate, Shape, Tuning

# What replaces the planner's choice, if anything does.
Forced = Candidate | TransposedPlan | None

# With more tokens than this for an expert, torch's GEMM is faster than the general kernel.
_MOST_GENERAL_TOKENS = 8
# Up to here, it may not be on some GPU.
_MOST_GENERAL_TOKENS_TRIED = 32
# Up to this many tokens for an expert, the kernels for many are no rival.
_MOST_FEW_TOKENS = 96
# The dequantized copy is made this many weights at a time.
_STRIP = 1 << 28
_log = logging.getLogger("bnb_core")


def limits_of(gpu: Gpu) -> Limits:
    shared = gpu.shared_per_block, gpu.shared_per_multiprocessor
    return Limits(gpu.families, gpu.multiprocessors, *shared, gpu.capability)


class Form(NamedTuple):
    """All that launches depend on, but for the input's rows and alignment."""

    dtype: torch.dtype
    experts: int
    n: int
    k: int
    granule: int  # consecutive weights that share a scale, or 0 if tensor cores cannot read this weight
    quant_type: str
    has_codebook: bool

    @classmethod
    def of(cls, dtype: torch.dtype, weight: Weight4) -> "Form":
        *stack, n, k = weight.shape
        experts, granule = math.prod(stack), 32 if (k | weight.scales.blocksize) % 64 else 64
        if (
            dtype is torch.float32
            or weight.packed.data_ptr() % 16
            or k % granule
            or not 0 < experts * n * k < granule << 31
        ):
            granule = 0
        return cls(dtype, experts, n, k, granule, weight.quant_type, weight.codebook is not None)

    def problem(self, m: int) -> Problem:
        return Problem(m, self.n, self.k, self.granule, self.experts)


class Choice(NamedTuple):
    """The kernel that serves a product: by a plan, or else `tokens` at a time. With neither, it dequantizes."""

    kernel: str
    plan: Plan | LargePlan | None = None
    tokens: int = 0

    def __str__(self) -> str:
        if self.plan:
            return str(self.plan)
        return f"a warp for each row and {self.tokens} token(s)" if self.tokens else "dequantize, then torch's GEMM"


def check_forced(plan: Plan | LargePlan | TransposedPlan, form: Form, m: int, fits: bool, limits: Limits) -> None:
    if not (fits and plan.serves(form.problem(m), limits)):
        raise ValueError(
            f"The forced plan ({plan}) does not fit {m} rows of {form.dtype} by a weight of {form.n} by {form.k}. "
            "Take one of `candidates` for this problem; they need aligned 16-bit operands"
        )


class Matmul4Launcher:
    """The 4-bit products of one backend."""

    def __init__(self, gpu: Gpu, forced: Forced = None, tuning: Tuning | None = None) -> None:
        self.gpu, self.forced, self.tuning, self.limits = gpu, forced, tuning, limits_of(gpu)
        # A plan for the transposed product leaves this one alone.
        self._forced = None if isinstance(forced, TransposedPlan) or getattr(forced, "transposed", False) else forced
        self._planner = lru_cache(SHAPES_KEPT)(partial(Planner, self.limits))
        self._launches = lru_cache(SHAPES_KEPT)(self._launches_of)

    def prepare(
        self, dtype: torch.dtype, weight: Weight4, epilogue: Epilogue | None, inherited: Product
    ) -> Callable[..., Tensor]:
        """A `Product`. `inherited` serves a stack of experts where dequantizing is faster.

        Where a kernel serves, it also takes a contiguous and 8-byte aligned `out`.
        """

        def otherwise(x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None) -> Tensor:
            if 0 in x.shape[:-1] or not weight.shape[-2]:
                return x.new_empty((*x.shape[:-1], weight.shape[-2]))
            return by_gemm(self.gpu, x, weight, epilogue) if starts is None else inherited(x, weight, starts, epilogue)

        return product_of(self._launches(Form.of(dtype, weight)), weight, epilogue, otherwise)

    def launch_for(self, form: Form, x_shape: torch.Size) -> Launch:
        """For a caller that has addresses instead of tensors, all of them multiples of 16."""
        return self._launches(form)(x_shape, True)

    def describe(self, x: Tensor, weight: Weight4) -> tuple[str | None, str]:
        """The kernel that reads the weight, and its plan."""
        form, m = Form.of(x.dtype, weight), math.prod(x.shape[:-1])
        if not m * form.n:
            return None, "nothing to compute"
        choice = self.choose(form, m, not x.data_ptr() % 16)
        if form.experts > 1 and not choice.tokens:
            return None, "a product for each expert in turn"
        is_tuned = not (self._forced or x.data_ptr() % 16) and self._tuned(form, m)
        return choice.kernel, f"{choice} (tuned)" if is_tuned else str(choice)

    def _has_tiles(self, form: Form) -> bool:
        """Whether tensor cores can read this form. Turing's have no bfloat16."""
        return bool(form.granule) and (form.dtype is torch.float16 or TURING not in self.gpu.families)

    def candidates(self, form: Form, m: int) -> Iterator[Candidate]:
        """Every way to multiply `m` aligned rows by one weight, the likeliest first. `bnb-core tune` times these."""
        if self._has_tiles(form):
            small, large = by_estimate(form.problem(m), self.limits), large_cost.ranked(form.problem(m), self.limits)
            kinds = (small, large) if isinstance(self.default(form, m), Plan) else (large, small)
            yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*kinds)))
        if m <= _MOST_GENERAL_TOKENS_TRIED:
            yield "general"
        yield "gemm"

    def default(self, form: Form, m: int, aligned: bool = True) -> Candidate:
        """What serves a product that is neither forced nor tuned."""
        _, experts, n, k, granule, _, has_codebook = form
        planner = self._planner(n, k, granule, experts, not has_codebook) if aligned and self._has_tiles(form) else None
        plan: Plan | LargePlan | None = planner.plan(m) if planner else None
        if planner and m > _MOST_FEW_TOKENS * experts:
            to_beat = planner.estimate(m) or large_cost.by_gemm(form.problem(m), self.limits)
            plan = large_cost.quickest(form.problem(m), self.limits, False, to_beat) or plan
        return plan or ("general" if m <= _MOST_GENERAL_TOKENS * experts else "gemm")

    def _tuned(self, form: Form, m: int) -> Candidate | None:
        # Tuning times one dtype. Its winners serve the other only where both run at the same speed.
        is_alike = form.dtype is torch.float16 or self.gpu.capability >= 80
        if not (self.tuning and form.granule and is_alike) or form.experts > 1 or form.has_codebook:
            return None
        return self.tuning.winner(Shape(form.n, form.k, form.granule), m, partial(self.candidates, form))

    def choose(self, form: Form, m: int, aligned: bool) -> Choice:
        """For `m` rows of input, which start at a multiple of 16 bytes if `aligned`."""
        dtype, experts, _, _, granule, _, has_codebook = form
        kind, fits = TYPE_NAMES[dtype], aligned and self._has_tiles(form)
        if isinstance(self._forced, (Plan, LargePlan)):
            check_forced(self._forced, form, m, fits, self.limits)
        chosen = self._forced or (aligned and self._tuned(form, m)) or self.default(form, m, aligned)
        if isinstance(chosen, LargePlan):
            return Choice(chosen.kernel(kind), chosen, chosen.tokens)
        if isinstance(chosen, Plan):
            function, tokens, granule, warp_rows, _ = chosen.tiling
            return Choice(f"{function}_{kind}_{tokens}_{granule}_{warp_rows}", chosen, tokens)
        if has_codebook or chosen == "general":
            tokens = GENERAL_TOKENS[m > experts]
            return Choice(f"matmul4_general_{kind}_{tokens}", None, tokens)
        return Choice(f"dequantize_4bit_{kind}")

    def _launches_of(self, form: Form) -> Callable[[torch.Size, bool], Launch]:
        packed_map = cache(partial(TensorMap, self.gpu.device, form.experts * form.n, form.k // 2, 64))
        return lru_cache(LENGTHS_KEPT)(partial(self._bind, form, packed_map))

    def _bind(
        self, form: Form, packed_map: Callable[[int, int], TensorMap], x_shape: torch.Size, aligned: bool
    ) -> Launch:
        gpu, (dtype, experts, n, k, _, quant_type, _) = self.gpu, form
        new_result, m = allocator(gpu.index, dtype, *x_shape[:-1], n), math.prod(x_shape[:-1])
        if not m * n:
            return Launch(new_result)
        name, plan, tokens = choice = self.choose(form, m, aligned)
        _log.debug("New plan for %d rows by a 4-bit weight of %d by %d: %s, %s", m, n, k, name, choice)
        if not tokens:
            return Launch(new_result)
        if isinstance(plan, LargePlan):
            return large_launch.bind(gpu, self.limits, plan, form.problem(m), dtype, quant_type, new_result)

        tiles = token_tiles(form.problem(m), tokens)
        bind = partial(
            gpu.kernel(name).bind,
            x=...,
            packed=...,
            weight=...,
            starts=...,
            m=m,
            n=n,
            k=k,
            experts=experts,
            codebook=CODEBOOKS[quant_type],
        )
        if plan is None:
            return Launch(
                new_result, bind((ceil_div(n, GENERAL_THREADS // 32) * tiles, 1, 1), GENERAL_THREADS, out=...)
            )

        dependent = gpu.has_dependent_launch
        grid = tiles, plan.groups, plan.splits
        bind = partial(
            bind, grid, plan.threads, plan.shared_bytes, dependent, gain=GAINS[quant_type], geometry=plan.geometry
        )
        x_map = weight_map = None
        if plan.tiling.family == HOPPER:
            x_map = TensorMap(gpu.device, m, 2 * k, 128, plan.stored_tokens, 2 * plan.k_warps)
            weight_map = packed_map(plan.rows, plan.k_warps)
        if plan.splits == 1:
            return Launch(new_result, bind(out=..., partials=0), x_map, weight_map)
        return Launch(
            new_result, bind(out=0, partials=...), x_map, weight_map, *bind_sum(gpu, dtype, plan.splits, m, n)
        )


@torch.no_grad()
def by_gemm(gpu: Gpu, x: Tensor, weight: Weight4, epilogue: Epilogue | None) -> Tensor:
    """Dequantize, and multiply by torch's GEMM."""
    n, k = weight.shape
    out = x.new_empty((*x.shape[:-1], n))
    y = out.view(-1, n)
    x, bias = x.view(y.shape[0], k), None if epilogue is None else epilogue.bias.to(x.dtype).view(-1)
    # Strips are alike, and start on a multiple of 8 elements.
    rows = min(n, 256 * ceil_div(ceil_div(n, max(1, ceil_div(n * k, _STRIP))), 256))
    strip = x.new_empty((rows, k))
    for first in range(0, n, rows):
        dense, columns = strip[: n - first], y[:, first : first + rows]
        dequantize_4bit(gpu, weight, dense, first * k)
        if bias is None:
            torch.mm(x, dense.t(), out=columns)
        else:
            torch.addmm(bias[first : first + rows], x, dense.t(), out=columns)
    return out
