"""Optimizer steps: for a batch of parameters, and as operators for one."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.forms import mark_changed
from ..backends import backend_for
from ..formats.optimizer_step import RULES, Addresses, Batch, Rule, Settings
from .checks import check_choice
from .library import operator
from .optim_checks import check_batch, check_settings, check_steps
from .optim_plan import Plan


class Update(NamedTuple):
    """A step that has passed its checks. A caller with several can so take all of them or none."""

    settings: Settings
    batch: Batch
    plan: Plan
    addresses: Addresses

    def run(self) -> None:
        self.plan.step(self.settings, self.batch, self.addresses)
        mark_changed(self.batch.params)


def find_rule(optimizer_name: str) -> Rule:
    check_choice("optimizer_name", optimizer_name, RULES)
    return RULES[optimizer_name]


def prepare(settings: Settings, batch: Batch, plan: Plan | None = None) -> Update:
    """Check a step. An earlier `plan` saves most of that if the tensors have kept their forms, wherever they lie."""
    check_settings(settings)
    check_steps(batch.steps, 0 if batch.counters else 1)
    first = batch.params[0]
    if isinstance(settings.lr, Tensor):
        # Kernels read a rate that is on a GPU when they run, so it can change between replays of a graph.
        lr = settings.lr.reshape(())
        settings = settings._replace(lr=float(lr) if lr.is_cpu else lr.to(first.device, torch.float32))

    backend = backend_for(first)
    key: tuple[object, ...] = backend, settings.rule, settings.rounding_seed is None, list(batch.state)
    key += batch.group, batch.positions, batch.paged
    if plan is None or plan.key != key or not (addresses := plan.locate(batch)):
        check_batch(settings, batch)
        plan = Plan(backend.prepare_step(settings, batch), key, batch)
        addresses = plan.locate(batch, just_checked=True)
    return Update(settings, batch, plan, addresses)


def _update_one(
    settings: Settings, g: Tensor, p: Tensor, step: int, tensors: Mapping[str, Tensor | None], eight_bit: bool
) -> None:
    def need(key: str) -> Tensor:
        if (tensor := tensors[key]) is None:
            raise ValueError(f"{key} is None, but the {settings.rule.name} rule needs it")
        return tensor

    state = {key: [need(key)] for key in settings.rule.state_layout(p.shape, eight_bit)}
    if settings.max_unorm > 0 and tensors["unorm_vec"] is not None:
        state["unorm_vec"] = [need("unorm_vec")]
    state |= {key: [need(key)] for key in settings.rule.book_keys if eight_bit}
    prepare(settings, Batch([p], [g], state, [step])).run()


def _no_result(optimizer_name: str, *arguments: object) -> None:
    find_rule(optimizer_name)


@operator(
    "optimizer_update_32bit(str optimizer_name, Tensor(a0!) g, Tensor(a1!) p, Tensor(a2!) state1, "
    "Tensor(a3!)? state2, Tensor(a4!)? unorm_vec, float max_unorm, float param_norm, float beta1, float beta2, "
    "float beta3, float alpha, float eps, float weight_decay, int step, float lr, float gnorm_scale, "
    "bool skip_zeros=False) -> ()",
    _no_result,
)
def optimizer_update_32bit(
    optimizer_name: str, g: Tensor, p: Tensor, state1: Tensor, state2: Tensor | None, unorm_vec: Tensor | None,
    max_unorm: float, param_norm: float, beta1: float, beta2: float, beta3: float, alpha: float, eps: float,
    weight_decay: float, step: int, lr: float, gnorm_scale: float, skip_zeros: bool = False,
) -> None:  # fmt: skip
    """A negative `param_norm` is measured on the device."""
    settings = Settings(
        *(find_rule(optimizer_name), lr, beta1, beta2, beta3, eps, weight_decay, alpha),
        gradient_scale=gnorm_scale,
        skip_zeros=bool(skip_zeros),
        max_unorm=max_unorm,
        param_norm=param_norm,
    )
    _update_one(settings, g, p, step, {"state1": state1, "state2": state2, "unorm_vec": unorm_vec}, eight_bit=False)


@operator(
    "optimizer_update_8bit_blockwise(str optimizer_name, Tensor(a0!) g, Tensor(a1!) p, Tensor(a2!) state1, "
    "Tensor(a3!)? state2, float beta1, float beta2, float beta3, float alpha, float eps, int step, float lr, "
    "Tensor(a4!) qmap1, Tensor(a5!)? qmap2, Tensor(a6!) absmax1, Tensor(a7!)? absmax2, float weight_decay, "
    "float gnorm_scale, bool skip_zeros=False) -> ()",
    _no_result,
)
def optimizer_update_8bit_blockwise(
    optimizer_name: str, g: Tensor, p: Tensor, state1: Tensor, state2: Tensor | None, beta1: float, beta2: float,
    beta3: float, alpha: float, eps: float, step: int, lr: float, qmap1: Tensor, qmap2: Tensor | None,
    absmax1: Tensor, absmax2: Tensor | None, weight_decay: float, gnorm_scale: float, skip_zeros: bool = False,
) -> None:  # fmt: skip
    """The code books must ascend."""
    settings = Settings(
        *(find_rule(optimizer_name), lr, beta1, beta2, beta3, eps, weight_decay, alpha),
        gradient_scale=gnorm_scale,
        skip_zeros=bool(skip_zeros),
    )
    tensors = {"state1": state1, "state2": state2, "absmax1": absmax1, "absmax2": absmax2}
    _update_one(settings, g, p, step, {**tensors, "qmap1": qmap1, "qmap2": qmap2}, eight_bit=True)
