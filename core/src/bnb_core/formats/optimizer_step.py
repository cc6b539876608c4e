"""An optimizer step, in the form that both the kernels and the reference take."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .sizes import ceil_div

# Elements of 8-bit state that share an absmax.
STATE_BLOCKSIZE = 256
BOOK_KEYS = ("qmap1", "qmap2")
# In the state of a parameter whose step has been captured in a graph: an int32 that counts the steps since.
COUNTER_KEY = "steps_on_device"


class Rule(NamedTuple):
    """An update rule. Its states are `state1`, `state2` and a second half of `state1`, as far as it has them."""

    name: str
    states: int
    decays_gradient: bool = False
    squares: int | None = None  # which of its states sums squared gradients

    @property
    def book_keys(self) -> tuple[str, ...]:
        return BOOK_KEYS[: self.states]

    def state_layout(self, shape: Sequence[int], eight_bit: bool) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that holds a parameter's state."""
        layout = {}
        for number, halves in enumerate([(2,) if self.states == 3 else (), ()][: self.states], start=1):
            layout[f"state{number}"] = (*halves, *shape), torch.uint8 if eight_bit else torch.float32
            if eight_bit:
                layout[f"absmax{number}"] = (*halves, ceil_div(math.prod(shape), STATE_BLOCKSIZE)), torch.float32
        return layout

    @property
    def slots(self) -> Sequence[tuple[int, int]]:
        """For each state: the number in its keys, and which half of those tensors it is."""
        return ((1, 0), (2, 0), (1, 1))[: self.states]


# LAMB and LARS differ from Adam and SGD only in setting `max_unorm`.
RULES = {
    "adam": Rule("Adam", 2, squares=1),
    "lamb": Rule("Adam", 2, squares=1),
    "ademamix": Rule("Ademamix", 3, squares=1),
    "momentum": Rule("Momentum", 1, decays_gradient=True),
    "lars": Rule("Momentum", 1, decays_gradient=True),
    "rmsprop": Rule("Rmsprop", 1, decays_gradient=True, squares=0),
    "adagrad": Rule("Adagrad", 1, decays_gradient=True, squares=0),
    "lion": Rule("Lion", 1),
}


class Settings(NamedTuple):
    """The numbers and switches of a step. A rule reads only those that it has."""

    rule: Rule
    lr: float | Tensor
    beta1: float
    beta2: float
    beta3: float
    eps: float
    weight_decay: float
    alpha: float = 0.0
    t_alpha: float = 0.0
    t_beta3: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    bias_correction: bool = True
    adam_w_mode: bool = True
    gradient_scale: float = 1.0
    skip_zeros: bool = False
    max_unorm: float = 0.0
    param_norm: float = -1.0  # measured if negative
    rounding_seed: int | None = None  # None rounds to nearest

    @property
    def coupled_decay(self) -> float:
        """How much of the parameter is added to the gradient."""
        return self.weight_decay if self.rule.decays_gradient or not self.adam_w_mode else 0.0

    @property
    def decoupled_decay(self) -> float:
        """How much of the parameter is removed, per unit of learning rate."""
        return self.weight_decay - self.coupled_decay

    @property
    def clip_slack(self) -> float:
        """What is added to `max_unorm` times the parameter's norm."""
        return self.eps if self.rule.states == 1 else 0.0

    @property
    def for_norm(self) -> "Settings":
        """The settings whose direction is measured for clipping."""
        return self._replace(weight_decay=0.0) if self.rule.decays_gradient else self


class Batch(NamedTuple):
    """Parameters of one device whose state is stored alike. Each sequence has an item for each parameter."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    # By the keys of `Rule.state_layout`. 8-bit state also has `Rule.book_keys`, whose codebooks are usually one tensor
    # many times. "unorm_vec", if there, receives the squared norm of a clipped direction; see also `COUNTER_KEY`.
    state: Mapping[str, Sequence[Tensor]]
    # The number of this step, from 1. With counters, each is advanced and then added to it.
    steps: Sequence[int]
    # Where the parameters are in their optimizer, which gives each its own random rounding.
    positions: Sequence[int] = (0,)
    group: int = 0
    # Whether some of the state may be in unified memory.
    paged: bool = False
    # If the parameters are shards, this adds a tensor up over the processes that hold the others.
    sum_over_shards: Callable[[Tensor], Tensor] | None = None

    @property
    def eight_bit(self) -> bool:
        return "qmap1" in self.state

    @property
    def counters(self) -> Sequence[Tensor]:
        return self.state.get(COUNTER_KEY, ())

    def noise_id(self, item: int) -> int:
        return ((self.group << 20) + self.positions[item]) % 2**32


# Where a batch's tensors lie: by the keys of its state, and by "param" and "grad". It may be 0 for an empty tensor.
Addresses = Mapping[str, list[int]]


def log_beta(beta: float) -> float:
    return math.log(beta) if beta else -math.inf
