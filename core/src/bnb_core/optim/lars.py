"""LARS (You, Gitman and Ginsburg, 2017), with its trust ratio as a clip."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer1State
from .options import require_momentum
from .variants import with_bits


class LARS(Optimizer1State):
    """SGD whose direction is clipped to `max_unorm` times each parameter's norm."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor, momentum: float = 0, dampening: float = 0,
        weight_decay: float = 0, nesterov: bool = False, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, max_unorm: float = 0.02, *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        require_momentum(momentum)
        super().__init__(
            "lars", params, lr, (momentum, dampening), 0.0, weight_decay, optim_bits, args, min_8bit_size, max_unorm,
            nesterov=nesterov, stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip


class LARS8bit(LARS):
    """LARS with 8-bit state."""

    __init__ = with_bits(LARS.__init__, 8)


class LARS32bit(LARS):
    """LARS with 32-bit state."""

    __init__ = with_bits(LARS.__init__, 32)
