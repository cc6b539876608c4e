"""Becomes `bnb_core.optim`, with each class also in the submodule where bitsandbytes has it."""

import copyreg

from bnb_core import optim
from bnb_core.optim import *  # noqa: F403 - for editors and type checkers
from bnb_core.optim import lars, optimizer
from bnb_core.optim.pickling import reduce_by_name

from ._alias import alias

vars(lars).update(PytorchLARS=optim.PytorchLARS)
vars(optimizer).update({name: vars(optim)[name] for name in ("GlobalOptimManager", "MockArgs", "Optimizer8bit")})

# transformers' Trainer gives embeddings 32-bit state only if str(optimizer_class) has "bitsandbytes" in it.
for _class in vars(optim).values():
    if isinstance(_class, type) and issubclass(_class, optim.Optimizer8bit):
        _class.__module__ = _class.__module__.replace(optim.__name__, __name__)
        # A pickle would otherwise name this package, and not open with the core alone.
        copyreg.pickle(_class, reduce_by_name)

alias(__name__, optim)
