"""Keeps the inputs of checkpointed blocks in the host's memory, from the forward to the backward.

A block's input leaves while the next block's forward runs, and returns while the next block's backward does. Only the
copies run on another stream. Memory is taken and freed on the block's own, so the allocator reuses it at once.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.saved import keep_elsewhere

# A smaller input is not worth the host's time.
LEAST_BYTES = 8 << 20
# A block's work hides the copy if it has this many weights for each of a token's values: an H100 multiplies by that
# many while PCIe 4 moves one.
LEAST_WEIGHTS_FOR_A_VALUE = 20_000
_MARK = "bnb_core.checkpoint"


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Parked:
    """Copies a tensor to `host`, once the GPU has reached `ready`."""

    _fetched: Tensor | None = None

    def __init__(self, tensor: Tensor, host: Tensor, ready: torch.cuda.Event) -> None:
        self._own, self._side = torch.cuda.current_stream(tensor.device), _stream_of(tensor.device)
        self._host = host
        self._side.wait_event(ready)
        with torch.cuda.stream(self._side):
            self._host.copy_(tensor.detach(), non_blocking=True)
        self._own.wait_stream(self._side)

    def prefetch(self, *_: Any) -> None:
        if self._fetched is None:
            with torch.cuda.stream(self._own):
                self._fetched = torch.empty_like(self._host, device=self._own.device, pin_memory=False)
            self._side.wait_stream(self._own)
            with torch.cuda.stream(self._side):
                self._fetched.copy_(self._host, non_blocking=True)
            self._arrived = self._side.record_event()

    def fetch(self) -> Tensor:
        self.prefetch()
        self._own.wait_event(self._arrived)
        tensor, self._fetched = self._fetched, None
        assert tensor is not None
        return tensor

    def __del__(self) -> None:
        if self._fetched is not None:  # a backward stopped short, and the copy may still be writing
            self._own.wait_event(self._arrived)


class Offloader:
    """That of one family of blocks."""

    def __init__(self, block: nn.Module) -> None:
        self._weights = sum(
            each.in_features * each.out_features for each in block.modules() if isinstance(each, nn.Linear)
        )
        self.count, self.has_failed = 0, False

    def call(self, run: Callable[[], Any], given: list[Any]) -> Any:
        """`run` calls a compiled and checkpointed block, with the arguments `given`."""
        inputs = [each for each in given if self._is_worth_it(each)]
        if not inputs or self.has_failed or torch.cuda.is_current_stream_capturing():
            return run()
        ready = torch.cuda.current_stream(inputs[0].device).record_event()
        result = run()
        first = result[0] if isinstance(result, tuple | list) and result else result
        node: Any = first.grad_fn if isinstance(first, Tensor) else None
        if not isinstance(node, torch.autograd.function.FunctionCtx):
            return result
        addresses = {each.data_ptr() for each in inputs}
        node.metadata[_MARK] = addresses  # type: ignore[attr-defined]
        # What both blocks are given, such as an encoder's output, stays.
        for earlier in {each.grad_fn for each in inputs}:
            if leaving := earlier.metadata.pop(_MARK, set()) - addresses:
                self._park(earlier, leaving, node, ready)
        return result

    def _is_worth_it(self, value: Any) -> bool:
        if type(value) is not Tensor or not value.is_cuda or value.grad_fn is None or value.nbytes < LEAST_BYTES:
            return False
        shares_memory = torch.cuda.get_device_properties(value.device).is_integrated
        return not shares_memory and self._weights >= LEAST_WEIGHTS_FOR_A_VALUE * value.shape[-1]

    def _park(self, earlier: Any, leaving: set[int], node: Any, ready: torch.cuda.Event) -> None:
        for place, tensor in enumerate(earlier.saved_tensors):
            if type(tensor) is Tensor and tensor.data_ptr() in leaving and tensor.is_contiguous():
                try:
                    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
                except RuntimeError:  # WSL, for one, pins little
                    self.has_failed = True
                    return
                parked = _Parked(tensor, host, ready)
                keep_elsewhere(earlier, place, parked.fetch)
                node.register_prehook(_weakly(parked.prefetch))
                self.count += 1


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """A node keeps its hooks after its backward, for as long as the loss is held."""
    reference = weakref.WeakMethod(method)
    return lambda *args: (alive := reference()) and alive(*args)
