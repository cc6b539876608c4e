"""Keeps inference tensors out of layers. They can be neither trained nor overwritten once that mode has ended."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
