"""Becomes `bnb_core.nn`, and adds `modules`."""

from bnb_core import nn
from bnb_core.nn import *  # noqa: F403 - for editors and type checkers
from bnb_core.nn import parametrize

from .._alias import alias
from .._classes import rehome
from ..utils import INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING as _LAYOUTS
from . import modules as modules

# axolotl imports this private name, to set up experts that it has scattered over ranks.
vars(parametrize).update(_register_parametrization_hooks=parametrize.attach)
rehome([each for each in vars(nn).values() if isinstance(each, type)], modules.__name__)
alias(__name__, nn, modules=modules, INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING=_LAYOUTS)
