"""Becomes `bnb_core.optim`, with each class also in the submodule where bitsandbytes has it."""

import copyreg

import torch
from torch import Tensor

from bnb_core import functional, optim
from bnb_core.optim import *  # noqa: F403 - for editors and type checkers
from bnb_core.optim import lars, optimizer
from bnb_core.optim.checkpoint import TENSOR_KEYS
from bnb_core.optim.pickling import reduce_by_name

from ._alias import alias
from ._old_arguments import accept_old_arguments
from .utils import sync_gpu

vars(lars).update(PytorchLARS=optim.PytorchLARS)
vars(optimizer).update({name: vars(optim)[name] for name in ("GlobalOptimManager", "MockArgs", "Optimizer8bit")})
vars(optimizer).update(F=functional, sync_gpu=sync_gpu)

accept_old_arguments(optim.Optimizer1State)
accept_old_arguments(optim.Optimizer2State)


def _get_state_double_buffer(self: optim.Optimizer8bit, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return self.get_state_buffer(p.detach().expand(2, *p.shape), dtype)


# To resume a paged optimizer, unsloth loads its state on the host, and then moves it itself with these.
optim.Optimizer8bit.non_castable_tensor_keys = frozenset(TENSOR_KEYS)  # type: ignore[attr-defined]
optim.Optimizer8bit._get_state_double_buffer = _get_state_double_buffer  # type: ignore[attr-defined]

# transformers' Trainer gives embeddings 32-bit state only if str(optimizer_class) has "bitsandbytes" in it.
# unsloth asks the same of the base class that defines `step`.
_exported = [each for each in vars(optim).values() if isinstance(each, type) and issubclass(each, optim.Optimizer8bit)]
for _class in {base for each in _exported for base in each.__mro__ if issubclass(base, optim.Optimizer8bit)}:
    _class.__module__ = _class.__module__.replace(optim.__name__, __name__)
for _class in _exported:
    # A pickle would otherwise name this package, and not open with the core alone.
    copyreg.pickle(_class, reduce_by_name)

alias(__name__, optim)
