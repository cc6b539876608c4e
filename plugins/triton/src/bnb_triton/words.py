"""Writes a few words to a device, in the order of the stream."""

from collections.abc import Sequence

from torch import Tensor

from .kernels.words import write_words
from .launcher import Launcher

# Every GPU takes a kilobyte of arguments.
_AT_ONCE = 64


def write(launch: Launcher, table: Tensor, first: int, words: Sequence[int]) -> None:
    """`words` are unsigned, and go to the int64 of `table` from `first` on."""
    padded = (*words, *[0] * _AT_ONCE)
    run = launch.bind(write_words, table, 0, 0, padded[:_AT_ONCE], num_warps=1)
    for done in range(0, len(words), _AT_ONCE):
        run((1, 1, 1), table.data_ptr(), first + done, len(words) - done, padded[done : done + _AT_ONCE])
