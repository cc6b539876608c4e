"""Functions of `bitsandbytes.functional` that the core has no use for.

They cannot be defined there: torch.compile finds a function's globals by its module's name, which is an alias.
"""

from collections.abc import Iterable
from ctypes import c_void_p

import torch
from torch import Tensor

from bnb_core._torch.private import plain_tensors, untraced


@untraced
def get_ptr(A: Tensor | None) -> c_void_p | None:
    """The address of a tensor's first element, as `lib` takes it."""
    if type(A) is Tensor:
        return c_void_p(A.data_ptr())
    with plain_tensors():
        return None if A is None else c_void_p(A.data_ptr())


def is_on_gpu(tensors: Iterable[Tensor | None]) -> bool:
    """Raise unless the tensors are all on one device, which may be the CPU. Paged tensors do not count."""
    devices = {str(each.device) for each in tensors if each is not None and not getattr(each, "is_paged", False)}
    if len(devices) > 1:
        raise RuntimeError(f"The tensors are on {' and '.join(sorted(devices))}; move them to one device with .to()")
    return True


def has_avx512bf16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. False where torch is too old to tell."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())
