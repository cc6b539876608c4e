"""Lion (Chen et al., 2023)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer1State
from .variants import paged, with_bits


class Lion(Optimizer1State):
    """Moves each element by `lr`, against the sign of its momentum."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-4, betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0, optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096,
        is_paged: bool = False, *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(
            "lion", params, lr, betas, 0.0, weight_decay, optim_bits, args, min_8bit_size, is_paged=is_paged,
            stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip


class Lion8bit(Lion):
    """Lion with 8-bit state."""

    __init__ = with_bits(Lion.__init__, 8)


class Lion32bit(Lion):
    """Lion with 32-bit state."""

    __init__ = with_bits(Lion.__init__, 32)


class PagedLion(Lion):
    """`Lion` with state in unified memory."""

    __init__ = paged(Lion.__init__)


class PagedLion8bit(Lion8bit):
    """`Lion8bit` with state in unified memory."""

    __init__ = paged(Lion8bit.__init__)


class PagedLion32bit(Lion32bit):
    """`Lion32bit` with state in unified memory."""

    __init__ = paged(Lion32bit.__init__)
