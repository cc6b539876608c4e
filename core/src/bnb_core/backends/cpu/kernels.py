"""Calls the library's kernels, and gives them their threads and scratch memory."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_num_threads

from ..._torch.threads import parallel_functions
from ...plugins.cpu.table import ENUMS, KERNELS, TEAM
from ...plugins.cuda.table.spec import check_names

DTYPES = {getattr(torch, name): number for number, name in enumerate(ENUMS["DTYPE"])}

_C_TYPES: dict[str, Any] = {"i32": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64, "f32": ctypes.c_float}
_CACHE_LINE = 64
# A Python thread keeps its scratch memory up to this size, since fresh pages cost more than a small kernel does.
_MOST_KEPT_BYTES = 32 << 20

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


# OpenMP's threads do not survive a fork, and a child that waited for them would hang.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class _Team(threading.local):
    """What one Python thread passes to every kernel. Only the thread itself may use its scratch memory."""

    def __init__(self) -> None:
        self.functions = parallel_functions()
        self.arrange(1, 0)

    def arrange(self, threads: int, scratch_bytes: int) -> None:
        scratch = np.empty(scratch_bytes + _CACHE_LINE - 1, np.uint8)
        start = scratch.ctypes.data + -scratch.ctypes.data % _CACHE_LINE
        packed = TEAM.pack(threads=threads, scratch=start, scratch_bytes=scratch_bytes, **self.functions)
        self.current = threads, packed, scratch


class Kernels:
    """The kernels of one level. `used` collects the names of those that run."""

    def __init__(self, library: ctypes.CDLL, level: str, used: set[str] | None = None) -> None:
        self.level = level
        self._used = used
        self._team = _Team()
        self._functions = {name: library[f"bnb_{name}_{level}"] for name in KERNELS}
        for name, function in self._functions.items():
            function.argtypes = [_C_TYPES.get(param.type, ctypes.c_void_p) for param in KERNELS[name]]
            function.restype = ctypes.c_int64

    def caller(self, name: str, *names: str) -> Callable[..., bool]:
        """A function that takes the values of `names`, which must be the kernel's parameters, in order.

        Pointers are addresses, None, or the bytes of a struct. It returns whether the kernel accepted its operands.
        """
        if list(names) != (wanted := [param.name for param in KERNELS[name][1:]]):
            raise TypeError(f"The parameters of {name} are {wanted}, not {list(names)}")
        function, team, used = self._functions[name], self._team, self._used

        def call(*values: Any) -> bool:
            if used is not None:
                used.add(name)
            threads = 1 if _is_forked else get_num_threads()
            if team.current[0] != threads:
                team.arrange(threads, 0)
            _, packed, scratch = team.current
            while (lacking := function(packed, *values)) > 0:
                team.arrange(threads, lacking)
                _, packed, scratch = team.current
            if len(scratch) > _MOST_KEPT_BYTES:
                team.arrange(threads, 0)
            return not lacking

        return call

    def run(self, name: str, **values: Tensor | torch.dtype | bytes | float | None) -> None:
        """Call a kernel by the names of its parameters, with tensors and dtypes as they are."""
        params = KERNELS[name][1:]
        check_names(name, params, values)
        names = [param.name for param in params]
        self.caller(name, *names)(*[_plain(values[each]) for each in names])


def _plain(value: object) -> object:
    return value.data_ptr() if isinstance(value, Tensor) else DTYPES[value] if isinstance(value, torch.dtype) else value


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
