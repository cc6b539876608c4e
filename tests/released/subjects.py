"""What is recorded of each release. All of it must run under every release, so it uses only the first one's API."""

import torch
from torch import nn

import bnb_core
from bnb_core import nn as layers
from bnb_core import optim
from bnb_core.nn.parametrize import replace_parameter_4bit

WIDTH = 64


def _parametrized():
    layer = nn.Linear(WIDTH, 8)
    replace_parameter_4bit(layer, "weight", compress_statistics=True)
    return layer


def _converted(**options):
    return bnb_core.quantize(
        nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, 8)), progress=False, **options
    )


def _values():
    return (torch.randn(3, WIDTH),)


def _indices():
    return (torch.tensor([[0, 5, 2]]),)


def _routed():
    return torch.randn(3, WIDTH), torch.tensor([0, 1, 1]), torch.tensor([1], dtype=torch.int32)


# A function that makes the module, and one that makes its arguments.
MODULES = {
    "nf4-nested": (lambda: layers.LinearNF4(WIDTH, 8), _values),
    "fp4-plain": (lambda: layers.LinearFP4(WIDTH, 8, compress_statistics=False), _values),
    "bfloat16-storage": (lambda: layers.Linear4bit(WIDTH, 8, quant_storage=torch.bfloat16), _values),
    "int8": (lambda: layers.Linear8bitLt(WIDTH, 8, has_fp16_weights=False, threshold=2.0), _values),
    "int8-trainable": (lambda: layers.Linear8bitLt(WIDTH, 8), _values),
    "embedding-nf4": (lambda: layers.EmbeddingNF4(6, WIDTH), _indices),
    "embedding-int8": (lambda: layers.Embedding8bit(6, WIDTH), _indices),
    "embedding-stable": (lambda: layers.StableEmbedding(6, WIDTH), _indices),
    "experts": (lambda: layers.GroupedLinear4bit(layers.Params4bit(torch.randn(2, 8, WIDTH))), _routed),
    "parametrized": (_parametrized, _values),
    "model-4bit": (_converted, _values),
    "model-int8": (lambda: _converted(bits=8), _values),
}
# torch refuses to pickle a parametrized module.
UNPICKLABLE = {"parametrized"}

_SMALL = {"lr": 0.01, "min_8bit_size": 256}
OPTIMIZERS = {
    **{
        name: lambda params, name=name: getattr(optim, name)(params, **_SMALL)
        for name in [
            "Adam8bit",
            "AdamW8bit",
            "AdamW32bit",
            "AdEMAMix8bit",
            "LAMB8bit",
            "Lion8bit",
            "RMSprop8bit",
            "Adagrad8bit",
        ]
    },
    **{
        name: lambda params, name=name: getattr(optim, name)(params, momentum=0.9, **_SMALL)
        for name in ("SGD8bit", "LARS8bit")
    },
    "PytorchLARS": lambda params: optim.PytorchLARS(params, lr=0.01, momentum=0.9),
}


def parameters():
    """One with 8-bit state and a short last block, and one that is too small for it."""
    return [nn.Parameter(torch.randn(5, 60)), nn.Parameter(torch.randn(7))]


def step(optimizer, grads):
    """Returns the parameters after it."""
    params = optimizer.param_groups[0]["params"]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    optimizer.step()
    return [param.detach().clone() for param in params]
