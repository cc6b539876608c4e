"""One of every kind of module that holds a quantized `weight`."""

import pytest
import torch

from bnb_core import nn
from bnb_core.nn.parametrize import replace_parameter_4bit

N, K = 24, 192


def _parametrized():
    layer = torch.nn.Linear(K, N)
    replace_parameter_4bit(layer, "weight", compress_statistics=True)
    return layer


# Each is quantized by a move to a device, if not before.
LAYERS = {
    "4-bit": lambda: nn.LinearNF4(K, N),
    "4-bit-in-bfloat16": lambda: nn.LinearNF4(K, N, quant_storage=torch.bfloat16),
    "int8": lambda: nn.Linear8bitLt(K, N, has_fp16_weights=False, threshold=6.0),
    "4-bit-table": lambda: nn.EmbeddingNF4(N, K),
    "int8-table": lambda: nn.Embedding8bit(N, K),
}
KINDS = {
    **LAYERS,
    "experts": lambda: nn.GroupedLinear4bit(nn.Params4bit(torch.randn(2, N, K)), torch.nn.Parameter(torch.randn(2, N))),
    "parametrized": _parametrized,
}
TRAINABLE = {"int8-trainable": lambda: nn.Linear8bitLt(K, N)}


def each(builders, *names):
    return pytest.mark.parametrize("build", [pytest.param(builders[name], id=name) for name in names or builders])


def arguments_for(module, device, dtype=torch.float32):
    """The same at every call."""
    if isinstance(module, torch.nn.Embedding):
        return (torch.tensor([3, 23, 0], device=device),)
    x = torch.randn(3, K, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    if isinstance(module, nn.GroupedLinear4bit):
        return x, torch.tensor([0, 1, 1], device=device), torch.tensor([1], dtype=torch.int32, device=device)
    return (x,)


def output(module, device, dtype=torch.float32):
    return module(*arguments_for(module, device, dtype))
