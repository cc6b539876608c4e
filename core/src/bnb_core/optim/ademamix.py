"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024)."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer2State
from .options import Betas
from .variants import paged, with_bits


class AdEMAMix(Optimizer2State):
    """Adam plus `alpha` times a slow average of gradients.

    `alpha` warms up over `t_alpha` steps, and the third of `betas` over `t_beta3`.
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, betas: Betas = (0.9, 0.999, 0.9999), alpha: float = 5.0,
        t_alpha: int | None = None, t_beta3: int | None = None, eps: float = 1e-8, weight_decay: float = 1e-2,
        optim_bits: int = 32, min_8bit_size: int = 4096, is_paged: bool = False,
        *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(
            "ademamix", params, lr, betas, eps, weight_decay, optim_bits, None, min_8bit_size, is_paged=is_paged,
            alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3, stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip


class AdEMAMix8bit(AdEMAMix):
    """AdEMAMix with 8-bit state."""

    __init__ = with_bits(AdEMAMix.__init__, 8)


class AdEMAMix32bit(AdEMAMix):
    """AdEMAMix with 32-bit state."""

    __init__ = with_bits(AdEMAMix.__init__, 32)


class PagedAdEMAMix(AdEMAMix):
    """`AdEMAMix` with state in unified memory."""

    __init__ = paged(AdEMAMix.__init__)


class PagedAdEMAMix8bit(AdEMAMix8bit):
    """`AdEMAMix8bit` with state in unified memory."""

    __init__ = paged(AdEMAMix8bit.__init__)


class PagedAdEMAMix32bit(AdEMAMix32bit):
    """`AdEMAMix32bit` with state in unified memory."""

    __init__ = paged(AdEMAMix32bit.__init__)
