"""Turns an optimizer's options into the settings of a step. Each is honoured or refused, never ignored."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..formats.optimizer_step import Rule, Settings
from ..ops.optim_checks import check_settings

Betas = Sequence[float] | str

# Options of torch.optim and of older bitsandbytes releases, and the only value that each may have.
_ONLY_VALUES = {
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
    "lr_decay": 0,
    "initial_accumulator_value": 0,
    "percentile_clipping": 100,
    "block_wise": True,
}
# What a group holds only when it differs, so that an ordinary checkpoint has the keys that bitsandbytes writes.
EXTRA_DEFAULTS = {
    "nesterov": False,
    "bias_correction": True,
    "adam_w_mode": True,
    "stochastic_rounding": False,
    "seed": 0,
}


def refuse_unsupported(options: Mapping[str, Any]) -> None:
    for name, only in _ONLY_VALUES.items():
        if options.get(name, only) != only:
            raise ValueError(f"{name}={options[name]!r} is not supported; leave it at {only!r}, or use torch.optim")
    if options.get("centered"):
        raise NotImplementedError("centered=True needs a second state, which RMSprop lacks; use torch.optim.RMSprop")


def parse_betas(betas: Betas) -> Sequence[float]:
    """Command lines give them as a string such as "(0.9, 0.99)"."""
    return tuple(map(float, betas.strip("()[] ").split(","))) if isinstance(betas, str) else betas


def _betas(rule: Rule, given: Betas) -> list[float]:
    betas = list(map(float, parse_betas(given)))
    needed = max(rule.states, 2)
    if len(betas) < needed or any(betas[needed:]):
        raise ValueError(f"betas must be {needed} numbers for this optimizer, but it is {given!r}")
    return [*betas, 0.0][:3]


def settings_from(rule: Rule, config: Mapping[str, Any]) -> Settings:
    refuse_unsupported(config)
    extras = {name: config.get(name, default) for name, default in EXTRA_DEFAULTS.items()}
    beta1, beta2, beta3 = _betas(rule, config["betas"])
    dampening = 0.0
    # These constructors pack their options into `betas`, but a group or an override may name them.
    if rule.name == "Momentum":
        beta1, beta2, dampening = config.get("momentum", beta1), 0.0, config.get("dampening", beta2)
        if extras["nesterov"] and dampening:
            raise ValueError(f"Nesterov momentum needs zero dampening, but it is {dampening}")
    elif rule.name == "Rmsprop":
        beta1 = config.get("alpha", beta1)
        if config.get("momentum", beta2):
            raise NotImplementedError("momentum needs a second state, which RMSprop lacks; use torch.optim.RMSprop")
    return Settings(
        *(rule, config["lr"], beta1, beta2, beta3, config["eps"], config["weight_decay"], config.get("alpha", 0.0)),
        t_alpha=config.get("t_alpha") or 0.0,
        t_beta3=config.get("t_beta3") or 0.0,
        dampening=dampening,
        nesterov=bool(extras["nesterov"]),
        bias_correction=bool(extras["bias_correction"]),
        adam_w_mode=bool(extras["adam_w_mode"]),
        skip_zeros=bool(config["skip_zeros"]),
        max_unorm=config["max_unorm"],
        rounding_seed=extras["seed"] % 2**32 if extras["stochastic_rounding"] else None,
    )


def check_not_negative(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        value = options.get(name)
        if value is not None and not isinstance(value, Tensor) and not value >= 0:
            raise ValueError(f"{name} must be zero or more, but it is {value}")


def uses_8bit(config: Mapping[str, Any]) -> bool:
    if config["optim_bits"] not in (8, 32):
        raise NotImplementedError(f"optim_bits must be 8 or 32, but it is {config['optim_bits']!r}")
    return bool(config["optim_bits"] == 8)


def check_options(rule: Rule, config: Mapping[str, Any]) -> None:
    """What a group must meet when it is added."""
    check_not_negative(config, "lr", "eps", "weight_decay", "max_unorm", "alpha", "t_alpha", "t_beta3")
    uses_8bit(config)
    check_settings(settings_from(rule, config))


def require_momentum(momentum: float) -> None:
    if momentum == 0:
        raise NotImplementedError("Without momentum there is no state to keep; pass momentum, or use torch.optim.SGD")
