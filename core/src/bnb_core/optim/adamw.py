"""AdamW (Loshchilov and Hutter, 2017)."""

from .adam import Adam
from .variants import derive, paged, with_bits


class AdamW(Adam):
    """Adam with weight decay by default."""

    __init__ = derive(Adam.__init__, defaults={"weight_decay": 1e-2})


class AdamW8bit(AdamW):
    """AdamW with 8-bit state."""

    __init__ = with_bits(AdamW.__init__, 8, listed=True)


class AdamW32bit(AdamW):
    """AdamW with 32-bit state."""

    __init__ = with_bits(AdamW.__init__, 32, listed=True)


class PagedAdamW(AdamW):
    """`AdamW` with state in unified memory."""

    __init__ = paged(AdamW.__init__)


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with state in unified memory."""

    __init__ = paged(AdamW8bit.__init__)


class PagedAdamW32bit(AdamW32bit):
    """`AdamW32bit` with state in unified memory."""

    __init__ = paged(AdamW32bit.__init__)
