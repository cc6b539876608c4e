"""One optimizer step for one parameter, in place.

`optimizer_name` is "adam", "lamb", "ademamix", "momentum", "lars", "rmsprop", "adagrad" or "lion".
"""

from torch import Tensor

from ..ops import optim as ops

_MEASURE_PARAM_NORM = -1.0


def optimizer_update_32bit(
    optimizer_name: str, g: Tensor, p: Tensor, state1: Tensor, beta1: float, eps: float, step: int, lr: float,
    state2: Tensor | None = None, beta2: float = 0.0, beta3: float = 0.0, alpha: float = 0.0,
    weight_decay: float = 0.0, gnorm_scale: float = 1.0, unorm_vec: Tensor | None = None, max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> None:  # fmt: skip
    """Take step number `step`, counted from 1, with float32 state.

    With `max_unorm`, the direction is clipped to that many times the norm of `p`, and `unorm_vec`
    receives its squared norm before clipping.
    """
    ops.optimizer_update_32bit(
        optimizer_name, g, p, state1, state2, unorm_vec, max_unorm, _MEASURE_PARAM_NORM, beta1, beta2, beta3, alpha,
        eps, weight_decay, step, lr, gnorm_scale, skip_zeros,
    )  # fmt: skip


def optimizer_update_8bit_blockwise(
    optimizer_name: str, g: Tensor, p: Tensor, state1: Tensor, state2: Tensor | None, beta1: float, beta2: float,
    beta3: float, alpha: float, eps: float, step: int, lr: float, qmap1: Tensor, qmap2: Tensor | None,
    absmax1: Tensor, absmax2: Tensor | None, weight_decay: float = 0.0, gnorm_scale: float = 1.0,
    skip_zeros: bool = False,
) -> None:  # fmt: skip
    """Take step number `step`, counted from 1, with state stored as indices into ascending code books."""
    ops.optimizer_update_8bit_blockwise(
        optimizer_name, g, p, state1, state2, beta1, beta2, beta3, alpha, eps, step, lr, qmap1, qmap2, absmax1,
        absmax2, weight_decay, gnorm_scale, skip_zeros,
    )  # fmt: skip
