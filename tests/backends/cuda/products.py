"""Operands for testing the 4-bit products, with their results in float64."""

import copy
from typing import NamedTuple

import torch

from bnb_core import functional as F
from bnb_core.backends.cuda.matmul4 import launch as matmul4
from bnb_core.backends.reference import four_bit
from bnb_core.plugins.cuda.table.matmul4 import HOPPER, PORTABLE

# Relative error against float64. For bfloat16 this is about bitsandbytes' worst.
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 2e-6}
ROUTES = ["best", "portable", "general"]
RTX_SHARED_BYTES = 99 * 1024


def routed(gpu, route):
    """The GPU as it is, as an RTX card would be served, or as one before sm_80 would."""
    if route == "best":
        return gpu
    lesser = copy.copy(gpu)
    lesser.families -= {HOPPER} if route == "portable" else {HOPPER, PORTABLE}
    lesser.starts_early = False
    lesser.shared_per_block = min(gpu.shared_per_block, RTX_SHARED_BYTES)
    lesser.shared_per_multiprocessor = lesser.shared_per_block + 1024
    return lesser


class Product(NamedTuple):
    """The arguments of `matmul4.prepare`."""

    x: torch.Tensor
    packed: torch.Tensor
    scales: tuple
    n: int
    k: int
    quant_type: str
    bias: torch.Tensor | None

    def run(self, gpu):
        prepared = matmul4.prepare(gpu, *self)
        return prepared(self.x) if prepared else matmul4.by_gemm(gpu, *self)

    def exact(self):
        weight = torch.empty(self.n, self.k, device="cuda")
        four_bit.dequantize_4bit(self.packed, self.scales, self.quant_type, weight)
        return self.x.double() @ weight.double().t() + (0 if self.bias is None else self.bias.double())

    def check(self, result, exact=None):
        exact = self.exact() if exact is None else exact
        assert result.shape == exact.shape
        assert (result - exact).norm() < TOLERANCE[self.x.dtype] * exact.norm()


def product(m, n, k, dtype=torch.bfloat16, quant_type="nf4", blocksize=64, nested=True, bias=True):
    # Scales vary from block to block, so that taking the wrong one shows.
    weight = (
        torch.randn(n * k, device="cuda") * torch.rand(n * k // 32 + 1, device="cuda").repeat_interleave(32)[: n * k]
    )
    packed, state = F.quantize_4bit(
        weight / k**0.5, blocksize=blocksize, quant_type=quant_type, compress_statistics=nested
    )
    x = torch.randn(m, k, device="cuda", dtype=dtype)
    return Product(
        x, packed, state.scales(), n, k, quant_type, torch.randn(n, device="cuda", dtype=dtype) / 4 if bias else None
    )
