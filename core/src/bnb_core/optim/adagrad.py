"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer1State
from .options import refuse_unsupported
from .variants import derive, with_bits


class Adagrad(Optimizer1State):
    """As `torch.optim.Adagrad`, without `lr_decay` or an initial accumulator."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        refuse_unsupported({"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value})
        super().__init__(
            "adagrad", params, lr, (0.0, 0.0), eps, weight_decay, optim_bits, args, min_8bit_size,
            stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip


class Adagrad8bit(Adagrad):
    """Adagrad with 8-bit state."""

    __init__ = derive(Adagrad.__init__, defaults={"optim_bits": 8}, optim_bits=8)


class Adagrad32bit(Adagrad):
    """Adagrad with 32-bit state."""

    __init__ = with_bits(Adagrad.__init__, 32, listed=True)
