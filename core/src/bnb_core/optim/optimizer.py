"""The base classes of the optimizer families."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .batched import RuleOptimizer
from .options import Betas


class Optimizer1State(RuleOptimizer):
    """Follows the rule "momentum", "lars", "rmsprop", "adagrad" or "lion".

    Args:
        optim_bits: 8 or 32, the width of the state.
        args: an object whose attributes replace `optim_bits`, `min_8bit_size`, `max_unorm` and `skip_zeros`.
        min_8bit_size: parameters with fewer elements get 32-bit state.
        max_unorm: if positive, clips the direction of a step to this many times the parameter's norm.
        skip_zeros: leaves an element and its state alone when its gradient is zero.
        is_paged: keeps large states in unified memory.
        stochastic_rounding: rounds bfloat16 parameters at random, so that small updates add up.
        seed: decides that rounding.
    """

    def __init__(
        self, optimizer_name: str, params: ParamsT, lr: float | Tensor = 1e-3, betas: Sequence[float] = (0.9, 0.0),
        eps: float = 1e-8, weight_decay: float = 0.0, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, max_unorm: float = 0.0, skip_zeros: bool = False, is_paged: bool = False,
        *, nesterov: bool = False, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            optimizer_name, params, defaults, args, is_paged, optim_bits=optim_bits, min_8bit_size=min_8bit_size,
            max_unorm=max_unorm, skip_zeros=skip_zeros, nesterov=nesterov, stochastic_rounding=stochastic_rounding,
            seed=seed,
        )  # fmt: skip


class Optimizer2State(RuleOptimizer):
    """Follows the rule "adam", "lamb" or "ademamix". It shares the options of `Optimizer1State`."""

    def __init__(
        self, optimizer_name: str, params: ParamsT, lr: float | Tensor = 1e-3, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.0, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, max_unorm: float = 0.0, skip_zeros: bool = False, is_paged: bool = False,
        alpha: float = 0.0, t_alpha: int | None = None, t_beta3: int | None = None,
        *, bias_correction: bool = True, adam_w_mode: bool = True, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        schedules = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(
            optimizer_name, params, defaults | schedules, args, is_paged, optim_bits=optim_bits,
            min_8bit_size=min_8bit_size, max_unorm=max_unorm, skip_zeros=skip_zeros, bias_correction=bias_correction,
            adam_w_mode=adam_w_mode, stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip
