"""Where bitsandbytes defines its layers. A module of its own, since unsloth replaces a class here and not in `nn`."""

from bnb_core.functional import QuantState as QuantState
from bnb_core.nn import *  # noqa: F403
from bnb_core.optim import GlobalOptimManager as GlobalOptimManager

from ..utils import INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING as INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING
