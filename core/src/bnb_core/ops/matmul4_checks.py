"""What must hold before a 4-bit product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats.weight4 import Weight4
from .checks import FLOATS, check_choice, checked, checked_weight


def check_shapes(x: Tensor, shape: Sequence[int], transposed: bool = False) -> None:
    if len(shape) != 2 or not x.ndim or x.shape[-1] != shape[0 if transposed else 1]:
        raise ValueError(
            f"An input of shape {tuple(x.shape)} does not fit a weight of shape {tuple(shape)}: the weight must be "
            f"(out_features, in_features), and the input's last size {'out' if transposed else 'in'}_features"
        )


def check_stack(shape: Sequence[int], blocksize: int) -> None:
    if len(shape) != 3 or shape[0] < 1:
        raise ValueError(f"A stack of experts must be (experts, out_features, in_features), but it is {tuple(shape)}")
    if shape[1] * shape[2] % blocksize:
        raise ValueError(
            f"Each expert must hold whole blocks, but {shape[1]} x {shape[2]} weights are no multiple of {blocksize}; "
            "use a smaller blocksize"
        )


def checked_operands(
    x: Tensor, weight: Weight4, bias: Tensor | None, transposed: bool, starts: Tensor | None
) -> tuple[Weight4, Tensor | None]:
    """The weight and the bias, made contiguous."""
    check_choice("The input's dtype", x.dtype, FLOATS)
    shape, device = weight.shape, x.device
    if starts is None:
        check_shapes(x, shape, transposed)
    weight = checked_weight(weight, device)
    if starts is not None:
        check_stack(shape, weight.scales.blocksize)
        width = shape[1 if transposed else 2]
        if x.ndim != 2 or x.shape[1] != width:
            raise ValueError(
                f"The input must be (rows, {width}) for experts of {tuple(shape)}, but it is {tuple(x.shape)}"
            )
        checked("starts", starts, torch.int32, shape[0] - 1, device)
    if bias is not None:
        bias = checked("bias", bias, bias.dtype, shape[1 if transposed else 0], device)
    return weight, bias
