"""LARS in plain PyTorch, with torch's own state format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..ops.optim_checks import check_dense
from .options import check_not_negative


class PytorchLARS(torch.optim.Optimizer):
    """`torch.optim.SGD` whose direction is clipped to `max_unorm` times each parameter's norm."""

    def __init__(
        self, params: ParamsT, lr: float = 0.01, momentum: float = 0, dampening: float = 0, weight_decay: float = 0,
        nesterov: bool = False, max_unorm: float = 0.02,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults |= {"nesterov": nesterov, "max_unorm": max_unorm}
        check_not_negative(defaults, "lr", "momentum", "weight_decay", "max_unorm")
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum needs a momentum and zero dampening")
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("nesterov", False)
            group.setdefault("max_unorm", self.defaults["max_unorm"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all(group.keys() >= {"momentum", "dampening"} for group in state_dict["param_groups"]):
            raise ValueError("Cannot load the optimizer state; load it into the kind of optimizer that saved it")
        super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        members = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        check_dense(p.grad for _, p in members)
        for group, p in members:
            direction = self._with_momentum(group, p, p.grad.add(p, alpha=group["weight_decay"]))
            if group["max_unorm"] > 0:
                limit, norm = group["max_unorm"] * p.float().norm(), direction.float().norm()
                direction = direction * torch.where(norm > limit, limit / norm, 1.0)
            p.sub_(direction, alpha=group["lr"])
        return loss

    def _with_momentum(self, group: dict[str, Any], p: Tensor, gradient: Tensor) -> Tensor:
        if not group["momentum"]:
            return gradient
        state = self.state[p]
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = gradient
        else:
            state["momentum_buffer"].mul_(group["momentum"]).add_(gradient, alpha=1 - group["dampening"])
        buffer: Tensor = state["momentum_buffer"]
        return gradient.add(buffer, alpha=group["momentum"]) if group["nesterov"] else buffer
