"""What LLM.int8 stores."""

from typing import NamedTuple

from torch import Tensor


class Weight8(NamedTuple):
    """An int8 matrix whose row r stands for `codes[r] * scales[r] / 127`."""

    codes: Tensor
    scales: Tensor


class OutlierList(NamedTuple):
    """Outlier columns as kernels pass them on: an int32 count, then that many ascending column numbers."""

    words: Tensor

    def columns(self) -> Tensor:
        """Waits for the device."""
        return self.words[1 : 1 + int(self.words[0])].long()
