"""Stochastic gradient descent with momentum."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer1State
from .options import require_momentum
from .variants import with_bits


class SGD(Optimizer1State):
    """As `torch.optim.SGD`. A group's `betas` holds its momentum and dampening."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor, momentum: float = 0, dampening: float = 0,
        weight_decay: float = 0, nesterov: bool = False, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        require_momentum(momentum)
        super().__init__(
            "momentum", params, lr, (momentum, dampening), 0.0, weight_decay, optim_bits, args, min_8bit_size,
            nesterov=nesterov, stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip


class SGD8bit(SGD):
    """SGD with 8-bit state."""

    __init__ = with_bits(SGD.__init__, 8)


class SGD32bit(SGD):
    """SGD with 32-bit state."""

    __init__ = with_bits(SGD.__init__, 32)
