"""Chooses and launches the 4-bit product."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnb_core.formats.sizes import ceil_div
from bnb_core.formats.weight4 import Epilogue, Weight4

from .codec import dequantize_4bit, weight_arguments
from .kernels.four_bit_types import KINDS
from .kernels.matmul4 import by_tiles, few_tokens
from .launcher import Launch, Launcher, addresses

# The upper ends of the ranges of tokens that share a plan. A stack counts the tokens of an average expert.
_RANGES = 8, 16, 32, 64, 128
# With more tokens, this many weights at most are decoded at a time for torch's GEMM.
_STRIP = 1 << 28


class Plan(NamedTuple):
    """Each program of `kernel` makes a tile of `tokens` × `width` of the result."""

    kernel: Any
    tokens: int
    width: int
    constants: dict[str, Any]

    def __str__(self) -> str:
        return f"tiles of {self.tokens} × {self.width}"


class Matmul4:
    """The product with one weight. It holds addresses, and no tensor."""

    def __init__(self, launch: Launcher, dtype: torch.dtype, weight: Weight4, transposed: bool) -> None:
        self._launch, self._transposed = launch, transposed
        *stack, self._n, self._k = map(int, weight.shape)
        self._is_stack, self._experts = bool(stack), math.prod(stack)
        self._depth, self._width = (self._n, self._k) if transposed else (self._k, self._n)
        self._is_float32 = dtype is torch.float32
        self._takes_few = not (transposed or self._is_float32 or self._k % 64 or weight.scales.blocksize % 64)
        self._bound: dict[tuple[Any, ...], tuple[Launch, int, int, list[Any]]] = {}

    def _range(self, m: int) -> int | None:
        for most in _RANGES:
            if m <= most * self._experts:
                return most
        return None

    def plan(self, m: int) -> Plan | None:
        """None where torch's GEMM is faster. Experts never wait for that."""
        most = self._range(m)
        # One program walks along the whole sum, so a narrow result leaves most of the GPU idle.
        is_broad = self._is_stack or self._width >= 64 * self._launch.multiprocessors
        if self._takes_few and most and most <= 32:
            tokens = max(most, self._launch.fewest_tokens)
            rows, runs = (32, 4) if is_broad else (16, 8)
            return Plan(few_tokens, tokens, rows, {"ROWS": rows, "RUNS": runs, "num_warps": runs})
        whole_runs = self._k % 32 == 0
        is_quick = whole_runs and not self._is_float32
        if not (self._is_stack or (most and is_broad and is_quick)):
            return None
        tokens = 16 if most and most <= 16 else 64 if most in (32, 64) or not is_quick else 128
        width, step = (64, 128 if self._launch.stages > 2 else 64) if is_quick else (32, 32)
        constants = {"WIDTH": width, "STEP": step, "TRANSPOSED": self._transposed, "WHOLE_RUNS": whole_runs}
        options = {"num_warps": self._launch.warps, "num_stages": self._launch.stages if is_quick else 1}
        return Plan(by_tiles, tokens, width, constants | options)

    def __call__(self, x: Tensor, weight: Weight4, starts: Tensor | None, epilogue: Epilogue | None) -> Tensor:
        m, address = x.numel() // self._depth, x.data_ptr()
        out = x.new_empty((*x.shape[:-1], self._width))
        if not m:
            return out
        routing = None if starts is None else starts.data_ptr()
        key = self._range(m), address % 16 == 0, routing and routing % 16 == 0
        if (bound := self._bound.get(key)) is None:
            bias = None if epilogue is None else epilogue.bias
            if (plan := self.plan(m)) is None:
                return self._by_strips(x, weight, bias, out)
            operands = bias, *weight_arguments(weight), self._experts, self._n, self._k
            experts = max(1 << (self._experts - 1).bit_length(), 64)
            constants = {"KIND": KINDS[weight.quant_type], "TOKENS": plan.tokens, "EXPERTS": experts, **plan.constants}
            run = self._launch.bind(plan.kernel, x, out, starts, 0, 0, *operands, **constants)
            bound = self._bound[key] = run, plan.tokens, ceil_div(self._width, plan.width), addresses(operands)
        run, tokens, parts, fixed = bound
        # Each expert but one may waste most of a tile, but no tile is empty.
        tiles = min(ceil_div(m, tokens) + self._experts - 1, m)
        run((tiles * parts, 1, 1), address, out.data_ptr(), routing, m, tiles, *fixed)
        return out

    @torch.no_grad()
    def _by_strips(self, x: Tensor, weight: Weight4, bias: Tensor | None, out: Tensor) -> Tensor:
        n, k = self._n, self._k
        rows, result = x.view(-1, self._depth), out.view(-1, self._width)
        bias = None if bias is None else bias.view(-1).to(x.dtype)
        # Strips along the sum would each round the result.
        step = n if self._transposed else max(_STRIP // k // 32, 1) * 32
        dense = x.new_empty(min(step, n), k)
        for first in range(0, n, step):
            strip, columns, added = dense, result, bias
            if step < n:
                strip, columns = dense[: n - first], result[:, first : first + step]
                added = None if bias is None else bias[first : first + step]
            dequantize_4bit(self._launch, weight, strip, first * k)
            # Autocast leaves a product alone if it has `out`.
            if added is None:
                torch.mm(rows, strip if self._transposed else strip.t(), out=columns)
            else:
                torch.addmm(added, rows, strip if self._transposed else strip.t(), out=columns)
        return out
