"""Before 0.50, `Optimizer1State` and `Optimizer2State` had two more parameters, which galore-torch passes by position.

They were `percentile_clipping=100` and `block_wise=True`, and stood where `max_unorm` and `skip_zeros` are now.
Read as those, they clip each step to 100 times the norm of GaLore's stand-in for the parameter, which is zero.
"""

import functools
import inspect
from typing import Any

# Where they begin, not counting `self`.
_FIRST = 9


def _are_old(kind: type, pair: tuple[object, ...]) -> bool:
    """A percentile is an integer. Other values than the two defaults count only from a class that names them."""
    if not pair or type(pair[0]) is not int or not 0 < pair[0] <= 100:
        return False
    return pair == (100, True) or "percentile_clipping" in inspect.signature(kind).parameters


def accept_old_arguments(base: type[Any]) -> None:
    """Make the constructor of `base` drop the two. Its signature stays, since other clients go by that."""
    construct = base.__init__

    @functools.wraps(construct)
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        if _are_old(type(self), pair := args[_FIRST : _FIRST + 2]):
            if pair not in ((100,), (100, True)):
                raise ValueError(
                    f"{type(self).__name__} passes (percentile_clipping, block_wise) = {pair}, but bitsandbytes 0.50 "
                    "removed both; leave them at 100 and True, and clip with torch.nn.utils.clip_grad_norm_"
                )
            args = args[:_FIRST] + args[_FIRST + 2 :]
        construct(self, *args, **kwargs)

    base.__init__ = __init__
