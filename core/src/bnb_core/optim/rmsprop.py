"""RMSprop (Tieleman and Hinton, 2012)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer1State
from .options import refuse_unsupported
from .variants import with_bits


class RMSprop(Optimizer1State):
    """As `torch.optim.RMSprop`, without momentum or centring. A group's `betas` holds its alpha."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-2, alpha: float = 0.99, eps: float = 1e-8,
        weight_decay: float = 0, momentum: float = 0, centered: bool = False, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        refuse_unsupported({"centered": centered})
        if alpha == 0:
            raise NotImplementedError("With alpha=0 RMSprop has no state to keep; pass a positive alpha")
        super().__init__(
            "rmsprop", params, lr, (alpha, momentum), eps, weight_decay, optim_bits, args, min_8bit_size,
            stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip


class RMSprop8bit(RMSprop):
    """RMSprop with 8-bit state."""

    __init__ = with_bits(RMSprop.__init__, 8)


class RMSprop32bit(RMSprop):
    """RMSprop with 32-bit state."""

    __init__ = with_bits(RMSprop.__init__, 32)
