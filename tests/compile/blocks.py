"""A residual block of each kind of layer, and what a step through it yields."""

import torch
from torch import nn

from bnb_core.nn import Embedding8bit, EmbeddingNF4, Linear8bitLt, LinearFP4, LinearNF4

WIDTH = 128
KINDS = {
    "nf4": LinearNF4,
    "fp4-float-storage": lambda *sizes: LinearFP4(*sizes, compress_statistics=False, quant_storage=torch.bfloat16),
    "int8": lambda *sizes: Linear8bitLt(*sizes, has_fp16_weights=False, threshold=3.0),
    "int8-trainable": Linear8bitLt,
}
EMBEDDINGS = {"nf4": EmbeddingNF4, "int8": Embedding8bit}


class Block(nn.Module):
    """Nothing between its layers rounds, so compiled results can be held to eager ones."""

    def __init__(self, kind):
        super().__init__()
        self.up, self.down = KINDS[kind](WIDTH, 2 * WIDTH), KINDS[kind](2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def block(kind, device, dtype=torch.bfloat16):
    return Block(kind).to(dtype).to(device)


def rows(count, device, dtype=torch.bfloat16):
    return torch.randn(count, WIDTH, device=device, dtype=dtype, requires_grad=True)


def output_and_gradients(forward, module, x):
    y = forward(x)
    inputs = [x, *(p for p in module.parameters() if p.requires_grad)]
    slope = torch.linspace(-1, 1, y.numel(), device=y.device, dtype=y.dtype).view(y.shape)
    return [tensor.detach().clone() for tensor in (y, *torch.autograd.grad(y, inputs, slope))]


def assert_agree(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.dtype is b.dtype
        # Inductor may sum in another order, and round once where eager code rounds twice.
        assert (a - b).float().norm() <= 2 * torch.finfo(b.dtype).eps * b.float().norm() + 1e-5
