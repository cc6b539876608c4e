"""Block scales, in the form that both the kernels and the reference take."""

from typing import NamedTuple

from torch import Tensor


class Scales(NamedTuple):
    """One scale for every `blocksize` elements, plain or nested.

    Plain: scale[j] = absmax[j].
    Nested: scale[j] = book[codes[j]] * absmax[j // group] + offset, rounded after each operation.
    """

    blocksize: int
    absmax: Tensor
    codes: Tensor | None = None
    book: Tensor | None = None
    offset: Tensor | None = None
    group: int = 256


class Nested(NamedTuple):
    """Scales quantized in their turn: the tensors of nested `Scales`."""

    codes: Tensor
    absmax: Tensor
    book: Tensor
    offset: Tensor


# Where a scale is not finite, the state's own book holds a NaN here, so that the rest of its group stays whole.
# It is the signed book's entry just below zero, which that can best do without.
NAN_CODE = 126
