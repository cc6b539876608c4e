"""Adam (Kingma and Ba, 2014)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer2State
from .options import Betas, refuse_unsupported
from .variants import paged, with_bits


class Adam(Optimizer2State):
    """Unlike in `torch.optim.Adam`, weight decay is decoupled from the gradient."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, amsgrad: bool = False, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, is_paged: bool = False, *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        refuse_unsupported({"amsgrad": amsgrad})
        super().__init__(
            "adam", params, lr, betas, eps, weight_decay, optim_bits, args, min_8bit_size, is_paged=is_paged,
            stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip


class Adam8bit(Adam):
    """Adam with 8-bit state."""

    __init__ = with_bits(Adam.__init__, 8, listed=True)


class Adam32bit(Adam):
    """Adam with 32-bit state."""

    __init__ = with_bits(Adam.__init__, 32, listed=True)


class PagedAdam(Adam):
    """`Adam` with state in unified memory."""

    __init__ = paged(Adam.__init__, listed=True)


class PagedAdam8bit(Adam8bit):
    """`Adam8bit` with state in unified memory."""

    __init__ = paged(Adam8bit.__init__, listed=True)


class PagedAdam32bit(Adam32bit):
    """`Adam32bit` with state in unified memory."""

    __init__ = paged(Adam32bit.__init__, listed=True)
