"""The update rules, on float32 vectors. The counterpart of optim_rules.cuh.

Each takes step t's gradient and the states, and returns the direction to move against and the new states.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...formats.optimizer_step import Settings, log_beta

Result = tuple[Tensor, list[Tensor]]


def _average(old: Tensor, new: Tensor, beta: float) -> Tensor:
    return (old * beta).add_(new, alpha=1 - beta)


def _average_square(old: Tensor, new: Tensor, beta: float) -> Tensor:
    """In this order it overflows no sooner than its result does."""
    return (old * beta).addcmul_(new * (1 - beta), new)


def _over_root(x: Tensor, v: Tensor, eps: float) -> Tensor:
    return x / v.sqrt().add_(eps)


def bias_corrections(s: Settings, t: int) -> tuple[float, float]:
    return (1 - s.beta1**t, 1 - s.beta2**t) if s.bias_correction else (1.0, 1.0)


def _moments(s: Settings, t: int, g: Tensor, m: Tensor, v: Tensor, extra: Tensor | float = 0.0) -> Result:
    m, v = _average(m, g, s.beta1), _average_square(v, g, s.beta2)
    correction1, correction2 = bias_corrections(s, t)
    root = math.sqrt(correction2)
    return _over_root((m / correction1).add_(extra).mul_(root), v, s.eps * root), [m, v]


def ademamix_schedule(s: Settings, t: int) -> tuple[float, float]:
    """alpha and beta3 at step t."""
    alpha = s.alpha * t / s.t_alpha if t < s.t_alpha else s.alpha
    beta3 = s.beta3
    if t < s.t_beta3 and beta3:
        z = t / s.t_beta3
        beta3 = min(beta3, math.exp(1 / ((1 - z) / log_beta(s.beta1) + z / log_beta(beta3))))
    return alpha, beta3


def _ademamix(s: Settings, t: int, g: Tensor, m: Tensor, v: Tensor, slow: Tensor) -> Result:
    alpha, beta3 = ademamix_schedule(s, t)
    slow = _average(slow, g, beta3)
    direction, moments = _moments(s, t, g, m, v, alpha * slow)
    return direction, [*moments, slow]


def _momentum(s: Settings, t: int, g: Tensor, m: Tensor) -> Result:
    m = (m * s.beta1).add_(g, alpha=1 - s.dampening) if t > 1 else g
    return g.add(m, alpha=s.beta1) if s.nesterov else m, [m]


def _rmsprop(s: Settings, t: int, g: Tensor, v: Tensor) -> Result:
    v = _average_square(v, g, s.beta1)
    return _over_root(g, v, s.eps), [v]


def _adagrad(s: Settings, t: int, g: Tensor, v: Tensor) -> Result:
    v = v + g * g
    return _over_root(g, v, s.eps), [v]


def _lion(s: Settings, t: int, g: Tensor, m: Tensor) -> Result:
    ahead = _average(m, g, s.beta1)
    return torch.where(ahead.isnan(), ahead, ahead.sign()), [_average(m, g, s.beta2)]


ADVANCE: dict[str, Callable[..., Result]] = {
    "Adam": _moments,
    "Ademamix": _ademamix,
    "Momentum": _momentum,
    "Rmsprop": _rmsprop,
    "Adagrad": _adagrad,
    "Lion": _lion,
}
DECAYS_FIRST = {"Lion"}
