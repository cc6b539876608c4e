"""What must hold before an optimizer step."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from ..formats.codebooks import BOOK_SIZE
from ..formats.optimizer_step import BOOK_KEYS, COUNTER_KEY, Batch, Settings
from .checks import FLOATS, check_choice, check_device, checked

_layout = attrgetter("layout")
# The dtype and length of the state that does not depend on its parameter.
_FIXED = dict.fromkeys(BOOK_KEYS, (torch.float32, BOOK_SIZE))
_FIXED |= {"unorm_vec": (torch.float32, 1), COUNTER_KEY: (torch.int32, 1)}


def check_dense(grads: Iterable[Tensor]) -> None:
    if set(map(_layout, grads)) - {torch.strided}:
        raise RuntimeError(
            "A gradient is sparse, and these optimizers take only dense ones. Create embeddings with sparse=False, "
            "or give those parameters to torch.optim.SparseAdam"
        )


def check_settings(settings: Settings) -> None:
    if not all(0 <= beta < 1 for beta in (settings.beta1, settings.beta2, settings.beta3, settings.dampening)):
        raise ValueError(
            "betas, momentum and dampening must be at least 0 and below 1, but the betas are "
            f"{settings.beta1, settings.beta2, settings.beta3} and the dampening is {settings.dampening}"
        )


def check_steps(steps: Sequence[int], lowest: int = 1) -> None:
    for step in set(steps):
        if not lowest <= step < 2**31:
            raise ValueError(f"Steps count from 1 to 2**31 - 1, but one is {step}")


def _check_buffer(name: str, tensor: Tensor, dtype: torch.dtype, length: int, device: torch.device) -> None:
    if checked(name, tensor, dtype, length, device) is not tensor:
        raise ValueError(f"{name} is used in place and must be contiguous; replace it with its .contiguous() copy")


def check_batch(settings: Settings, batch: Batch) -> None:
    """All that follows from the forms of the tensors."""
    check_dense(batch.grads)
    device = batch.params[0].device
    for key in _FIXED.keys() & batch.state.keys():
        for tensor in batch.state[key]:
            _check_buffer(key, tensor, *_FIXED[key], device)
    for item, (param, grad) in enumerate(zip(batch.params, batch.grads, strict=True)):
        check_choice("A parameter's dtype", param.dtype, FLOATS)
        check_device("A parameter", param, device)
        check_device("A gradient", grad, device)
        if grad.dtype is not param.dtype or grad.numel() != param.numel():
            raise ValueError(
                f"A gradient must have its parameter's dtype and size, {param.dtype} and {tuple(param.shape)}, "
                f"but it has {grad.dtype} and {tuple(grad.shape)}"
            )
        if not param.is_contiguous() and any(n > 1 and not s for n, s in zip(param.shape, param.stride(), strict=True)):
            raise ValueError("A parameter is an expanded tensor, whose elements share memory; clone it")
        if settings.rounding_seed is not None and param.dtype is torch.float16:
            raise ValueError(
                "stochastic_rounding is for bfloat16 parameters, but one is float16; put it in a group without it"
            )
        for key, (shape, dtype) in settings.rule.state_layout(param.shape, batch.eight_bit).items():
            _check_buffer(key, batch.state[key][item], dtype, math.prod(shape), device)
