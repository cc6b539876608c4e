"""What the doctor asks of a backend: every operation, at small and ragged sizes that reach each family of kernels.

A trial makes its operands from fixed random numbers on the CPU, so every backend gets the very same ones.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32

from ... import functional as F
from ...backends import Backend, using
from ...backends.reference.composed import rotated_product
from ...backends.reference.decoding import add_terms
from ...formats.optimizer_step import RULES, STATE_BLOCKSIZE
from ...formats.projection import Projection
from ...formats.scales import Scales
from ...formats.weight4 import Epilogue, Form4, Weight4
from ...formats.weight8 import Weight8

# A few roundings of the largest result. torch may be set to multiply float32 as TF32, which is as coarse as float16.
_ROUNDINGS = {bfloat16: 2e-2, float16: 3e-3, float32: 3e-3}
_ONE_CODE = 1.5 / 255
# A backend may multiply exactly where the reference rounds to 8 bits, or round in another way.
_INT8_ERROR = 3e-2
_CPU = torch.device("cpu")


class Operands:
    """Random operands on a device. They depend only on the order of the calls."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._random = device, torch.Generator().manual_seed(0)

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=_CPU).to(dtype).to(self.device)

    def integers(self, dtype: torch.dtype, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._random, dtype=dtype, device=_CPU).to(self.device)

    def scales(self, count: int) -> Tensor:
        return self.integers(float32, 16, 256, count) / 4096

    def weight4(self, *shape: int, blocksize: int = 64, nested: bool = True) -> Weight4:
        blocks = math.ceil(math.prod(shape) / blocksize)
        scales = Scales(blocksize, self.scales(blocks))
        if nested:
            codes, codebook = self.integers(torch.uint8, 0, 256, blocks), F.create_dynamic_map().to(self.device)
            scales = Scales(blocksize, self.scales(math.ceil(blocks / 256)), codes, codebook, self.scales(1))
        packed = self.integers(torch.uint8, 0, 256, math.ceil(math.prod(shape) / 2))
        return Weight4(packed, scales, shape, "nf4" if nested else "fp4")

    def weight8(self, n: int, k: int) -> Weight8:
        return Weight8(self.integers(torch.int8, -127, 128, n, k), self.scales(n))


class Trial(NamedTuple):
    """Each result of `run` may differ from the reference's by `tolerance` times that one's largest element."""

    operation: str
    case: str
    run: Callable[[Backend, Operands], Sequence[Tensor]]
    tolerance: float = 0.0


def _quantize_4bit(dtype: torch.dtype, search: bool, backend: Backend, make: Operands) -> Sequence[Tensor]:
    weight = backend.quantize_4bit(make.normal(dtype, 17, 1000), Form4("nf4", 64, search))
    return weight.packed, weight.scales.absmax


def _dequantize_4bit(dtype: torch.dtype, backend: Backend, make: Operands) -> Sequence[Tensor]:
    out = make.normal(dtype, 17, 1000)
    backend.dequantize_4bit(make.weight4(17, 1000), out)
    return [out]


def _blockwise(dtype: torch.dtype, backend: Backend, make: Operands) -> Sequence[Tensor]:
    codebook, out = F.create_dynamic_map().to(make.device), make.normal(dtype, 17000)
    codes, absmax = backend.quantize_8bit(make.normal(dtype, 17000), codebook, 256)
    backend.dequantize_8bit(codes, Scales(256, absmax), codebook, out)
    return codes, absmax, out


def _gather(dtype: torch.dtype, backend: Backend, make: Operands) -> Sequence[Tensor]:
    rows = make.integers(torch.int64, 0, 7, 5)
    four, eight = make.normal(dtype, 5, 200), make.normal(dtype, 5, 200)
    backend.gather_4bit(rows, make.weight4(7, 200), four)
    backend.gather_int8(rows, make.weight8(7, 200), eight)
    return four, eight


def _matmul4(
    dtype: torch.dtype, m: int, n: int, k: int, backend: Backend, make: Operands, transposed: bool = False
) -> Sequence[Tensor]:
    x, weight = make.normal(dtype, m, n if transposed else k), make.weight4(n, k, nested=dtype is not float16)
    epilogue = None if transposed else Epilogue(make.normal(dtype, n))
    return [backend.prepare_matmul4(x, weight, transposed=transposed, epilogue=epilogue)(x, weight, None, epilogue)]


def _experts(dtype: torch.dtype, backend: Backend, make: Operands) -> Sequence[Tensor]:
    x, stack = make.normal(dtype, 21, 256), make.weight4(4, 48, 256)
    starts = torch.tensor([7, 7, 20], dtype=torch.int32, device=make.device)
    return [backend.prepare_matmul4(x, stack, starts=starts)(x, stack, starts, None)]


def _project(dtype: torch.dtype, backend: Backend, make: Operands) -> Sequence[Tensor]:
    x, down = make.normal(dtype, 3, 256), make.normal(float32, 5, 256)
    terms = [(make.normal(dtype, 3, n), down, make.normal(float32, n, 5), 0.02) for n in (200, 48)]
    layers = [Projection(make.weight4(len(each[2]), 256), None, *each) for each in terms]
    return backend.project_4bit(x, layers) or [
        add_terms(backend.prepare_matmul4(x, each.weight)(x, each.weight, None, None), x, each) for each in layers
    ]


def _attend(dtype: torch.dtype, backend: Backend, make: Operands) -> Sequence[Tensor]:
    query, key, value = (make.normal(dtype, 2, heads, 1, 64) for heads in (6, 2, 2))
    keys, values = (make.normal(dtype, 2, 2, 300, 64) for _ in range(2))
    place, mask = make.integers(torch.int64, 290, 291, 1), make.integers(torch.bool, 0, 2, 2, 1, 1, 300)
    mask[..., 291:] = False
    return backend.attend(query, key, value, keys, values, place, mask, 0.125), keys, values


def _int8(dtype: torch.dtype, m: int, n: int, k: int, backend: Backend, make: Operands) -> Sequence[Tensor]:
    x, weight, bias = make.normal(dtype, m, k), make.weight8(n, k), make.normal(dtype, n)
    x[-1, ::50] = 9  # outliers
    return [backend.prepare_int8(x, weight, bias, 6.0)(x, weight, bias)[0]]


def _rotated(dtype: torch.dtype, transposed: bool, backend: Backend, make: Operands) -> Sequence[Tensor]:
    x, weight = make.normal(dtype, 2100, 192 if transposed else 128), make.weight4(192, 128, nested=transposed)
    otherwise = backend.prepare_matmul4(x, weight, transposed=transposed, int8=True)
    return [rotated_product(backend, transposed, otherwise, x, weight, None, None)]


def _step(rule: str, bits: int, dtype: torch.dtype, backend: Backend, make: Operands) -> Sequence[Tensor]:
    count, states = 20 * STATE_BLOCKSIZE, RULES[rule].states
    # The parameter is smaller than its update, which its rounding then cannot hide.
    param, grad = make.normal(dtype, count) / 64, make.normal(dtype, count)
    given: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "beta3": 0.0, "alpha": 0.0, "eps": 1e-8, "step": 3, "lr": 0.1}
    kept = {}
    for number in range(1, states + 1):
        if bits == 32:
            kept[f"state{number}"] = make.normal(float32, count) if number == 1 else make.scales(count)
        else:
            kept[f"state{number}"] = make.integers(torch.uint8, 160, 256, count)
            kept[f"absmax{number}"] = make.scales(20)
            given[f"qmap{number}"] = F.create_dynamic_map(signed=number == 1).to(make.device)
    update: Any = F.optimizer_update_32bit if bits == 32 else F.optimizer_update_8bit_blockwise
    second = dict.fromkeys(["state2"] if bits == 32 else ["state2", "qmap2", "absmax2"])
    with using(backend, make.device):
        update(rule, grad, param, **second | given | kept)
    return param, *kept.values()


def trials() -> Iterator[Trial]:
    for dtype, rounding in _ROUNDINGS.items():
        name = str(dtype).removeprefix("torch.")
        yield Trial("quantize to 4 bits", name, partial(_quantize_4bit, dtype, False))
        yield Trial("search for scales", name, partial(_quantize_4bit, dtype, True))
        yield Trial("dequantize 4 bits", name, partial(_dequantize_4bit, dtype))
        yield Trial("blockwise 8 bits", name, partial(_blockwise, dtype))
        yield Trial("embedding rows", name, partial(_gather, dtype), rounding)
        for m, (n, k) in [(3, (37, 77)), *itertools.product((1, 13, 70, 300), [(200, 640)])]:
            case = f"{m} rows of {name} by {n}x{k}"
            yield Trial("4-bit product", case, partial(_matmul4, dtype, m, n, k), rounding)
            yield Trial("its transpose", case, partial(_matmul4, dtype, m, n, k, transposed=True), rounding)
            yield Trial("int8 product", case, partial(_int8, dtype, m, n, k), rounding)
        for transposed in False, True:
            case = f"{name}{', transposed' * transposed}"
            yield Trial("4-bit product in int8", case, partial(_rotated, dtype, transposed), _INT8_ERROR)
        yield Trial("4-bit experts", name, partial(_experts, dtype), rounding)
        yield Trial("decoding: joined products", name, partial(_project, dtype), rounding)
        yield Trial("decoding: attention", name, partial(_attend, dtype), rounding)
        for rule, bits in itertools.product(("adam", "lion"), (32, 8)):
            tolerance = max(1e-4 if dtype is float32 else rounding, _ONE_CODE if bits == 8 else 0)
            operation, case = f"{RULES[rule].name}'s step", f"{name}, {bits}-bit state"
            yield Trial(operation, case, partial(_step, rule, bits, dtype), tolerance)
