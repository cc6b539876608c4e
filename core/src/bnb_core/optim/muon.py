"""Muon (Jordan et al., 2024), with the options and the update of `torch.optim.Muon`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._torch.sharding import is_sharded, join_like, shard_like
from ..formats.optimizer_step import COUNTER_KEY
from ..ops.optim import Update
from .batched import RuleOptimizer
from .manager import Config
from .members import Members
from .variants import with_bits

# Matrices of one shape are orthogonalized together, up to this many elements, which bounds the temporaries.
_STACK_SIZE = 1 << 24
# What multiplies the step of a matrix, by `adjust_lr_fn`.
_GAINS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(1, columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class Muon(RuleOptimizer):
    """Moves each matrix against its momentum, made nearly orthogonal. Give other parameters to another optimizer.

    Args:
        ns_coefficients: those of the Newton-Schulz iteration, for the first, third and fifth power.
        eps: the least norm that a direction is divided by.
        ns_steps: how often that iteration runs.
        adjust_lr_fn: "original", the default, or "match_rms_adamw", with which AdamW's learning rates carry over.
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315), eps: float = 1e-7,
        ns_steps: int = 5, adjust_lr_fn: str | None = None, *, optim_bits: int = 32, min_8bit_size: int = 4096,
        is_paged: bool = False, stochastic_rounding: bool = False, seed: int = 0,
    ) -> None:  # fmt: skip
        defaults: Config = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(
            "momentum", params, defaults, None, is_paged, optim_bits=optim_bits, min_8bit_size=min_8bit_size,
            max_unorm=0.0, skip_zeros=False, stochastic_rounding=stochastic_rounding, seed=seed,
        )  # fmt: skip

    def _group_config(self, group: Config) -> Config:
        # The rule reads `momentum` in place of these. Schedulers do so only if the groups have no betas.
        return super()._group_config(group) | {"betas": (0.0, 0.0)}

    def add_param_group(self, param_group: Config) -> None:
        super().add_param_group(param_group)
        try:
            _check(self._group_config(param_group), param_group["params"])
        except ValueError:
            self.param_groups.pop()
            raise

    def _take(self, batches: list[Members], groups: list[Config] | dict[int, Config]) -> None:
        for members in batches:
            _check(self.get_config(*members.position, groups[members.gindex]), members.params)
        super()._take([stack for members in batches for stack in _stacks(members)], groups)

    def _run(self, update: Update, members: Members, group: Config) -> None:
        """Two steps of SGD do all but the orthogonalization, so every backend's kernels serve."""
        settings, batch = update.settings, update.batch
        config, model, first = self.get_config(*members.position, group), members.params[0], batch.params[0]
        # Each of the two advances its counters, so the second gets copies.
        counters = {COUNTER_KEY: torch.stack(list(batch.counters)).unbind()} if batch.counters else {}

        # From zero, at a rate of -1, a parameter becomes its direction.
        directions = first.new_zeros(len(batch.params), *first.shape)
        average = settings._replace(lr=-1.0, gradient_scale=1 - settings.beta1, weight_decay=0.0, rounding_seed=None)
        self._plan((*members.position, "average"), average, batch._replace(params=directions.unbind())).run()

        if is_sharded(model):
            directions = shard_like(join_like(directions, model, (len(directions), *model.shape), leading=1), None)
        directions = _orthogonalize(directions, config["ns_coefficients"], config["ns_steps"], config["eps"])
        directions = shard_like(directions, model, leading=1).to(first.dtype).contiguous()

        # Without momentum, the state is only scratch memory.
        state = {"state1": torch.zeros_like(directions, dtype=torch.float32).unbind(), **counters}
        gain = _GAINS[config["adjust_lr_fn"] or "original"](*model.shape)
        move = settings._replace(beta1=0.0, nesterov=False, gradient_scale=gain)
        moving = batch._replace(grads=directions.unbind(), state=state, paged=False)
        self._plan((*members.position, "move"), move, moving).run()


class Muon8bit(Muon):
    """Muon with 8-bit momentum."""

    __init__ = with_bits(Muon.__init__, 8)


class Muon32bit(Muon):
    """Muon with 32-bit momentum."""

    __init__ = with_bits(Muon.__init__, 32)


def _check(config: Config, params: Sequence[Tensor]) -> None:
    for p in params:
        if p.ndim != 2:
            raise ValueError(
                f"Muon takes only matrices, but a parameter has shape {tuple(p.shape)}; "
                "give such parameters to another optimizer, such as AdamW8bit"
            )
    if (name := config["adjust_lr_fn"]) is not None and name not in _GAINS:
        raise ValueError(f"adjust_lr_fn must be None or one of {list(_GAINS)}, but it is {name!r}")
    if len(config["ns_coefficients"]) != 3 or not isinstance(config["ns_steps"], int) or config["ns_steps"] < 0:
        raise ValueError(
            "ns_coefficients must be three numbers and ns_steps a count, but they are "
            f"{config['ns_coefficients']!r} and {config['ns_steps']!r}"
        )
    for name in ("max_unorm", "skip_zeros", "dampening"):
        if config.get(name):
            raise ValueError(f"Muon has no {name}, but it is set to {config[name]!r}; remove it")


def _stacks(members: Members) -> Iterator[Members]:
    alike = defaultdict(list)
    for item, p in enumerate(members.params):
        alike[p.shape, p.dtype].append(item)
    for (shape, _), items in alike.items():
        count = max(1, _STACK_SIZE // max(1, shape.numel()))
        yield from (members.select(items[start : start + count]) for start in range(0, len(items), count))


def _orthogonalize(stack: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Bring the singular values of each matrix near 1, by applying an odd polynomial to them, in bfloat16."""
    first, third, fifth = coefficients
    is_tall = stack.shape[1] > stack.shape[2]
    x = (stack.mT if is_tall else stack).bfloat16()
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_(min=eps)
    for _ in range(steps):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=third, alpha=fifth), x, beta=first)
    return x.mT if is_tall else x
