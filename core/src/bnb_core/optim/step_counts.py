"""Step counts that advance when a graph is replayed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..formats.optimizer_step import COUNTER_KEY
from .manager import Config


class StepCounts:
    """Zeroed counters, made ahead of any capture, since a graph would zero them at every replay.

    A parameter's state gets one when its step is first captured. Its `step` then stands still, and the counter holds
    the steps since. Eager steps advance it too, so that they can be mixed with replays of any number of graphs.
    """

    def __init__(self) -> None:
        self._spare: dict[torch.device, Tensor] = {}
        self.in_use = False

    def keep_ready(self, device: torch.device, count: int) -> None:
        if device not in self._spare or self._spare[device].numel() < count:
            self._spare[device] = torch.zeros(2 * count, dtype=torch.int32, device=device)

    def hand_out(self, device: torch.device, states: Iterable[Config]) -> None:
        self.in_use = True
        for state in states:
            if COUNTER_KEY not in state:
                if (spare := self._spare.get(device)) is None or not len(spare):
                    raise RuntimeError("A graph cannot create step counters; call step() once before capturing it")
                state[COUNTER_KEY], self._spare[device] = spare[0], spare[1:]
