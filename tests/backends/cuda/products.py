"""Operands for testing the 4-bit products, with their results in float64."""

from typing import NamedTuple

import torch

from bnb_core import functional as F
from bnb_core.backends import Backend
from bnb_core.backends.cuda.runtime.gpu import gpu_at
from bnb_core.formats.weight4 import Epilogue, Weight4
from closeness import assert_near

ROUTES = ["best", "portable", "general"]


def routed(backend, route):
    return backend if route == "best" else backend.with_route(route)


class Case(NamedTuple):
    x: torch.Tensor
    packed: torch.Tensor
    scales: tuple
    n: int
    k: int
    quant_type: str
    bias: torch.Tensor | None
    codebook: torch.Tensor | None = None
    transposed: bool = False

    @property
    def weight(self):
        return Weight4(self.packed, self.scales, (self.n, self.k), self.quant_type, self.codebook)

    def stack(self, experts):
        return self.weight._replace(shape=(experts, self.n // experts, self.k))

    def run(self, backend, starts=None, **options):
        weight = self.weight if starts is None else self.stack(len(starts) + 1)
        epilogue = None if self.bias is None else Epilogue(self.bias)
        prepared = backend.prepare_matmul4(self.x, weight, transposed=self.transposed, starts=starts, epilogue=epilogue)
        return prepared(self.x, weight, starts, epilogue, **options)

    def dense(self):
        weight = torch.empty(self.n, self.k, device=self.x.device)
        Backend().dequantize_4bit(self.weight, weight)
        return weight.double()

    def exact(self):
        weight = self.dense() if self.transposed else self.dense().t()
        return self.x.double() @ weight + (0 if self.bias is None else self.bias.double())

    def check(self, result, exact=None):
        assert result.dtype == self.x.dtype
        assert_near(result, self.exact() if exact is None else exact)


def product(
    m, n, k, dtype=None, quant_type="nf4", blocksize=64, nested=True, bias=True, device="cuda", transposed=False
):
    # The default is a type that the GPU's tensor cores take.
    dtype = dtype or (torch.float16 if device == "cuda" and gpu_at(0).arch < 80 else torch.bfloat16)
    # Scales vary from block to block, so that taking the wrong one shows.
    weight = (
        torch.randn(n * k, device=device) * torch.rand(n * k // 32 + 1, device=device).repeat_interleave(32)[: n * k]
    )
    packed, state = F.quantize_4bit(
        weight / k**0.5, blocksize=blocksize, quant_type=quant_type, compress_statistics=nested
    )
    inputs, outputs = (n, k) if transposed else (k, n)
    x = torch.randn(m, inputs, device=device, dtype=dtype)
    bias = torch.randn(outputs, device=device, dtype=dtype) / 4 if bias else None
    return Case(x, packed, state.scales(), n, k, quant_type, bias, None, transposed)
