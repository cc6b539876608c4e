"""torch's grouped GEMM, which only some versions and devices have."""

import torch
from torch import Tensor

# Its operands' rows must be whole multiples of 16 bytes.
ALIGNMENT = 8


def has_grouped_mm(x: Tensor, stack_shape: tuple[int, ...]) -> bool:
    if not hasattr(torch.nn.functional, "grouped_mm") or not len(x) or any(n % ALIGNMENT for n in stack_shape[1:]):
        return False
    is_nvidia = x.is_cuda and torch.version.cuda is not None
    return torch.cuda.get_device_capability(x.device) >= (8, 0) if is_nvidia else x.is_cpu


def grouped_mm(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """The rows of `x` up to `ends[e]`, from the end before, times `stack[e]`, with gradients. `ends` is int32."""
    if has_grouped_mm(x, stack.shape):
        return torch.nn.functional.grouped_mm(x.contiguous(), stack, offs=ends)
    return torch.cat([rows @ each for rows, each in zip(x.tensor_split(ends[:-1].tolist()), stack, strict=True)])
