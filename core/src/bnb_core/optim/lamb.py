"""LAMB (You et al., 2019), with its trust ratio as a clip."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import Optimizer2State
from .options import Betas, refuse_unsupported
from .variants import derive, with_bits


class LAMB(Optimizer2State):
    """Adam whose direction is clipped to `max_unorm` times each parameter's norm.

    Without `adam_w_mode`, weight decay is added to the gradient.
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, amsgrad: bool = False, adam_w_mode: bool = True,
        optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096, max_unorm: float = 1.0,
        *, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        refuse_unsupported({"amsgrad": amsgrad})
        super().__init__(
            "lamb", params, lr, betas, eps, weight_decay, optim_bits, args, min_8bit_size, max_unorm,
            bias_correction=bias_correction, adam_w_mode=adam_w_mode, stochastic_rounding=stochastic_rounding,
            seed=seed,
        )  # fmt: skip


class LAMB8bit(LAMB):
    """LAMB with 8-bit state."""

    __init__ = derive(with_bits(LAMB.__init__, 8), max_unorm=1.0)


class LAMB32bit(LAMB):
    """LAMB with 32-bit state."""

    __init__ = with_bits(LAMB.__init__, 32)
