"""Checkpoints of other optimizers: those of `torch.optim` are converted, and those of another rule refused."""

import torch

from ..formats.optimizer_step import Rule
from .manager import Config
from .options import check_options, parse_betas

# What `torch.optim` calls each rule's states.
_TORCH_KEYS = {
    "Adam": ("exp_avg", "exp_avg_sq"),
    "Momentum": ("momentum_buffer",),
    "Rmsprop": ("square_avg",),
    "Adagrad": ("sum",),
}
# The options of `torch.optim` that our groups hold as `betas`, and those that only choose its implementation.
_TORCH_BETAS = {"Momentum": ("momentum", "dampening"), "Rmsprop": ("alpha", "momentum")}
_TORCH_ONLY = ("foreach", "fused", "capturable", "decoupled_weight_decay")


def from_torch_state(state: Config, rule: Rule) -> Config:
    """The state of `torch.optim` as float32 moments. Any other is returned as it is."""
    keys = _TORCH_KEYS.get(rule.name, ())
    if not keys or state.keys() - {"step"} != set(keys) or not all(torch.is_tensor(state[key]) for key in keys):
        return state
    # Its SGD counts no steps, and ours asks only whether there has been one.
    return {"step": state.get("step", 1)} | {f"moment{n}": state[key].float() for n, key in enumerate(keys, start=1)}


def _likely_rules(group: Config) -> set[str]:
    """The rules with one state store it alike, and a checkpoint names no rule. Their options differ, though."""
    (beta1, beta2, *_), eps = parse_betas(group["betas"]), group["eps"]
    likely = {
        "Momentum": not eps and beta2 <= beta1,
        "Lion": not eps and beta2,
        "Rmsprop": eps and beta1,
        "Adagrad": not beta1 or (eps and "base_momentum" in group),  # a cyclic scheduler sets any optimizer's betas
    }
    return {name for name, fits in likely.items() if fits}


def conform_group(saved: Config, own: Config, args: Config, rule: Rule) -> Config:
    """A saved group as it is to replace `own`. Raises if it is another rule's, or has an option that we lack."""
    # Muon stores its momentum as SGD does, on another scale.
    if ("ns_steps" in saved) != ("ns_steps" in own):
        raise ValueError("only one of the two optimizers is Muon; load it into the kind of optimizer that saved it")
    if "foreach" in saved or not saved.keys() >= {"betas", "eps"}:
        group = own | {name: value for name, value in saved.items() if name not in _TORCH_ONLY}
        if (names := _TORCH_BETAS.get(rule.name)) and saved.keys() >= set(names):
            group["betas"] = tuple(group.pop(name) for name in names)
        if saved.get("decoupled_weight_decay") is False:
            group["adam_w_mode"] = False
        check_options(rule, args | group)
        return group
    if rule.states == 1 and rule.name not in (likely := _likely_rules(saved)) and likely != _likely_rules(own):
        raise ValueError(
            f"betas={saved['betas']} with eps={saved['eps']} is unlike this optimizer; load it into the kind of "
            "optimizer that saved it, or, if this is that kind, create it with those options"
        )
    return saved
