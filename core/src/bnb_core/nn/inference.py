"""Keeps inference tensors out of layers. They can be neither trained nor overwritten once that mode has ended."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def outside_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():  # the first turns gradients on
        yield


def ordinary(tensor: Tensor) -> Tensor:
    """`tensor`, or an ordinary tensor in the same memory if it is an inference tensor."""
    if type(tensor) is not Tensor or not tensor.is_inference():
        return tensor
    with outside_inference():
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def make_ordinary(*modules: nn.Module) -> None:
    """`ordinary` for the modules' own parameters and buffers, so that they can be cast or loaded outside that mode."""
    for module in modules:
        for name, buffer in module._buffers.items():
            module._buffers[name] = buffer if buffer is None else ordinary(buffer)
        for name, old in module._parameters.items():
            if type(old) is nn.Parameter and old.is_inference():
                new = nn.Parameter(ordinary(old.detach()), old.requires_grad)
                vars(new).update(vars(old))
                try:
                    torch.utils.swap_tensors(old, new)  # ties hold
                except RuntimeError:  # something else holds it, such as a weak reference
                    module._parameters[name] = new
