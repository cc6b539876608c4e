"""The two halves of `lora`'s node on int8 tensor cores. Siblings share one rounded input.

The adapters' own products are not rounded to 8 bits.
"""

from torch import Tensor

from ..backends import backend_on
from ..formats.rotation import LowRank
from ..formats.weight4 import Weight4
from .checks import check_memory, check_weight_memory
from .matmul4_checks import checked_operands


def serves(hidden: Tensor, weights: list[Weight4]) -> bool:
    backend = backend_on(hidden.device)
    return all(backend.rotates(len(hidden), weight) for weight in weights)


def _checked(x: Tensor, weight: Weight4, bias: Tensor | None, transposed: bool) -> tuple[Weight4, Tensor | None]:
    check_weight_memory(weight)
    check_memory("bias", bias)
    return checked_operands(x, weight, None if bias is None else bias.to(x.dtype), transposed, None)


def products(
    x: Tensor, hidden: Tensor, ups: list[Tensor], biases: list[Tensor | None], weights: list[Weight4]
) -> list[Tensor]:
    backend, parts = backend_on(x.device), hidden.split([up.shape[1] for up in ups], 1)
    operands = [_checked(x, weight, bias, False) for weight, bias in zip(weights, biases, strict=True)]
    rows, ys = backend.rotate_input(x.contiguous().view(len(hidden), -1)), []
    for (weight, bias), part, up in zip(operands, parts, ups, strict=True):
        y = backend.rotated_product(rows, backend.rotate_4bit(weight, False), bias, x.dtype, LowRank(part, up))
        ys.append(y.view(*x.shape[:-1], -1).detach())  # a view could not be changed in place
    return ys


def transposed_sum(grads: list[Tensor], of_hidden: Tensor, down: Tensor | None, weights: list[Weight4]) -> Tensor:
    backend, total = backend_on(of_hidden.device), None
    for grad, weight in zip(grads, weights, strict=True):
        weight, _ = _checked(grad, weight, None, True)
        extra = LowRank(of_hidden, down.T) if total is None and down is not None else None
        rows = backend.rotate_input(grad.contiguous())
        total = backend.rotated_product(rows, backend.rotate_4bit(weight, True), None, grad.dtype, extra, total)
    assert total is not None
    return total
