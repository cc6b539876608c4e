"""The product with a stack of 4-bit experts."""

from torch import Tensor

from ..ops.matmul4 import matmul4
from .quant_state import QuantState


def grouped_matmul_4bit(A: Tensor, B: Tensor, quant_state: QuantState, starts: Tensor) -> Tensor:
    """Multiply each expert's rows of `A` by its weight's transpose, reading only experts that have rows.

    `B` packs a stack of shape (experts, out_features, in_features), and the rows of `A` are sorted by expert.
    `starts` is int32 and ascends, with the first row of every expert after the first, as for `torch.tensor_split`.
    """
    return matmul4(A, quant_state.weight(B), starts=starts)
