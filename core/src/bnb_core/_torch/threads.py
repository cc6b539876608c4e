"""The C functions that run work on torch's own threads."""

import ctypes
import sys
from pathlib import Path

import torch


def parallel_functions() -> dict[str, int]:
    """Their addresses by name, 0 for one that is missing.

    torch exports `torch_parallel_for` from 2.10. Before, its OpenMP library has `GOMP_parallel`, except on Windows.
    """
    # Elsewhere than on Windows, a look-up also searches the libraries that this one needs.
    path = Path(torch.__file__).parent / "lib" / "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    library = ctypes.CDLL(str(path))
    names = "torch_parallel_for", "GOMP_parallel"
    return {name: ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0 for name in names}
