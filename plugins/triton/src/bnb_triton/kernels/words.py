"""Kernels that compute nothing."""

from __future__ import annotations

import triton
import triton.language as tl

from .types import Int, Pointer, Words


@triton.jit
def nothing():
    """Building it shows whether Triton works at all."""
    pass


@triton.jit
def write_words(table: Pointer, first: Int, count: Int, words: Words):
    """Copies from the host by way of arguments, which needs no pinned memory, and which a graph can capture."""
    for i in tl.static_range(len(words)):
        tl.store(table + first + i, words[i].to(tl.int64, bitcast=True), i < count)
