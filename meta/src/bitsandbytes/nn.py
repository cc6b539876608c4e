"""Becomes `bnb_core.nn`. So does `nn.modules`, where bitsandbytes defines its layers and its pickles look for them."""

import sys

from bnb_core import nn
from bnb_core.nn import *  # noqa: F403 - for editors and type checkers

from ._alias import alias
from .utils import INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING as _LAYOUTS

sys.modules[f"{__name__}.modules"] = nn
alias(__name__, nn, modules=nn, INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING=_LAYOUTS)
