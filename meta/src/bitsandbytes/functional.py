"""Becomes `bnb_core.functional`, and adds the helpers that only code written for bitsandbytes needs."""

from bnb_core import functional
from bnb_core.functional import *  # noqa: F403 - for editors and type checkers

from ._alias import alias
from ._classes import rehome
from ._helpers import get_ptr as get_ptr
from ._helpers import has_avx512bf16 as has_avx512bf16
from ._helpers import is_on_gpu as is_on_gpu
from .cextension import lib as lib
from .utils import pack_dict_to_tensor as pack_dict_to_tensor
from .utils import unpack_tensor_to_dict as unpack_tensor_to_dict

name2qmap = {"dynamic": functional.create_dynamic_map()}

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
