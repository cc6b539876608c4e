"""Becomes `bnb_core.functional`, and adds the helpers that only code written for bitsandbytes needs."""

from collections.abc import Iterable
from ctypes import c_void_p

import torch
from torch import Tensor

from bnb_core import functional
from bnb_core._torch.private import plain_tensors
from bnb_core.functional import *  # noqa: F403 - for editors and type checkers

from ._alias import alias
from ._classes import rehome
from .cextension import lib as lib
from .utils import pack_dict_to_tensor as pack_dict_to_tensor
from .utils import unpack_tensor_to_dict as unpack_tensor_to_dict

name2qmap = {"dynamic": functional.create_dynamic_map()}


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


rehome([functional.QuantState], __name__)
alias(
    __name__,
    functional,
    get_ptr=get_ptr,
    has_avx512bf16=has_avx512bf16,
    is_on_gpu=is_on_gpu,
    lib=lib,
    name2qmap=name2qmap,
    pack_dict_to_tensor=pack_dict_to_tensor,
    unpack_tensor_to_dict=unpack_tensor_to_dict,
)
