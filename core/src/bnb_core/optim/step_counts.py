"""Step counts that advance when a CUDA graph is replayed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def _capturing(param: Tensor) -> bool:
    return param.is_cuda and torch.cuda.is_current_stream_capturing()


def refuse_capture(param: Tensor) -> None:
    """Call this before making state, since every replay of a graph would zero it again."""
    if _capturing(param):
        raise RuntimeError("A graph cannot create optimizer state; call step() once before capturing it")


class StepCounts:
    """From the first capture on, a parameter's `step` stands still and a counter on its GPU holds the steps since.

    Eager steps then use the counters too, so that they can be mixed with replays of any number of graphs.
    """

    def __init__(self) -> None:
        self._counters: dict[Tensor, Tensor] = {}
        self._in_use = False

    def reserve(self, params: Iterable[Tensor]) -> None:
        """Make counters ahead of any capture."""
        missing: dict[torch.device, list[Tensor]] = {}
        for param in params:
            if param in self._counters:
                if self._counters[param].device != param.device:
                    self._counters[param] = self._counters[param].to(param.device)
            elif param.is_cuda:
                refuse_capture(param)
                missing.setdefault(param.device, []).append(param)
        for device, members in missing.items():
            self._counters.update(
                zip(members, torch.zeros(len(members), dtype=torch.int32, device=device), strict=True)
            )

    def counters(self, params: Sequence[Tensor]) -> list[Tensor]:
        """The counters that a step of these parameters of one device must advance, if any."""
        if not _capturing(params[0]) and not (self._in_use and params[0] in self._counters):
            return []
        self.reserve(params)
        self._in_use = True
        return [self._counters[param] for param in params]

    def uncounted(self, param: Tensor) -> int:
        """How many steps the parameter has taken beyond its `step`. Waits for the GPU once graphs are in use."""
        return int(self._counters[param]) if self._in_use and param in self._counters else 0
