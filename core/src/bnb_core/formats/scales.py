"""Block scales, in the form that both the kernels and the reference take."""

from typing import NamedTuple

from torch import Tensor

from .sizes import ceil_div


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

    def plain(self) -> Tensor:
        """A float32 vector with each block's scale."""
        if self.codes is None or self.book is None or self.offset is None:
            return self.absmax.reshape(-1)
        values = self.book.reshape(-1).index_select(0, self.codes.reshape(-1).int())
        factors = self.absmax.reshape(-1, 1).expand(-1, self.group).reshape(-1)
        return values.mul_(factors[: len(values)]).add_(self.offset.reshape(()))

    def slice(self, first: int, end: int) -> "Scales":
        """Those of blocks `first` to `end`: a view, unless they are nested and start inside a group."""
        if self.codes is None:
            return Scales(self.blocksize, self.absmax.reshape(-1)[first:end])
        group, skipped = divmod(first, self.group)
        absmax = self.absmax.reshape(-1)[group : ceil_div(end, self.group)]
        nested = self._replace(absmax=absmax, codes=self.codes.reshape(-1)[first - skipped : end])
        return Scales(self.blocksize, nested.plain()[skipped:]) if skipped else nested


class Nested(NamedTuple):
    """Scales quantized in their turn: the tensors of nested `Scales`."""

    codes: Tensor
    absmax: Tensor
    book: Tensor
    offset: Tensor


# Where a scale is not finite, the state's own book holds a NaN here, so that the rest of its group stays whole.
# It is the signed book's entry just below zero, which that can best do without.
NAN_CODE = 126
