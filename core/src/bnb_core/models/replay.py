"""Runs a model one block at a time, without knowing how its blocks are wired.

The model's own `forward` is called every time. Blocks that are finished return their recorded results at once, and the
call is abandoned when the block at hand returns. So masks, positions and caches are always the model's own, and only
one block's weights need to be on the device, or in memory at all.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.trees import map_tensors, tensors_in
from .batches import Batch

# Gives the data of a parameter or a buffer, which may be on the meta device in the model.
Source = Callable[[Tensor], Tensor]
# For each batch, the results of the finished blocks.
Stream = list[dict[nn.Module, Any]]


class Arrived(BaseException):
    """Ends a `Replay.run` with its argument as the result. No `except Exception` in the model can catch it."""


@contextlib.contextmanager
def substituted(block: nn.Module, substitute: Source, but: Container[nn.Module] = ()) -> Iterator[None]:
    """For a while, the block's modules, `but` some, hold `substitute` of each of their parameters and buffers."""
    slots = [
        (table, name, tensor)
        for module in block.modules()
        if module not in but
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    try:
        for table, name, tensor in slots:
            if (new := substitute(tensor)) is not tensor:
                # A quantized weight is still a parameter after a move.
                is_bare = isinstance(tensor, nn.Parameter) and not isinstance(new, nn.Parameter)
                table[name] = nn.Parameter(new, False) if is_bare else new  # type: ignore[assignment]
        yield
    finally:
        for table, name, tensor in slots:
            table[name] = tensor  # type: ignore[assignment]


def moving_to(device: torch.device | None) -> Source:
    """Gives the copy on `device` of each tensor that has data. Tied weights share one."""
    copies: dict[int, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor if tensor.is_meta else tensor.to(device)
        return copies[id(tensor)]

    return move


@contextlib.contextmanager
def intercepted(modules: Iterable[nn.Module], instead: Callable[..., Any]) -> Iterator[None]:
    """For a while, a call of one of `modules` runs `instead(module, forward, args, kwargs)`."""

    def wrap(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(forward)(lambda *args, **kwargs: instead(module, forward, args, kwargs))

    own = {module: vars(module).get("forward") for module in modules}
    try:
        for module in own:
            vars(module)["forward"] = wrap(module, module.forward)
        yield
    finally:
        for module, forward in own.items():
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


def possible_blocks(model: nn.Module, layers: Sequence[nn.Module]) -> list[nn.Module]:
    """The `layers`, and the items of each list that holds one. The outermost that are called will be the blocks."""
    wanted, found = set(layers), dict.fromkeys(layers)
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not wanted.isdisjoint(module.modules()):
            found.update(dict.fromkeys(module.children()))
    return list(found)


def _fingerprint(result: Any) -> float:
    return sum(float(each.nan_to_num(math.nan, 0, 0).abs().sum(dtype=torch.float32)) for each in tensors_in(result))


def _spent(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A stand-in without memory, which shows if it is used after all."""
    if not tensor.is_floating_point():
        return tensor.to(device)
    return tensor.new_full((), math.nan, device=device or tensor.device).expand(tensor.shape)


class Replay:
    """Creating one runs the first batch. `blocks` are then in the order of their calls.

    With a `device`, all but the `layers` must be on it. Each block is then brought there to compute, and its results
    wait at `home`, where the layers are.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        batches: Sequence[Batch],
        device: torch.device | None,
        source: Source,
    ) -> None:
        self._model, self.batches, self._device, self._source = model, batches, device, source
        weight = next(layers[0].parameters())
        self.home = None if device is None else torch.device("cpu") if weight.is_meta else weight.device
        self._candidates = possible_blocks(model, layers)
        self._fingerprints: dict[nn.Module, float] = {}
        # False once skipping has been seen to change what the model computes. Every call then runs all earlier blocks.
        self.skips = True

        def trace(block: nn.Module, compute: Callable[[], Any], inputs: Any) -> Any:
            with self.resident(block):
                result = compute()
            self._fingerprints.setdefault(block, _fingerprint(result))
            return result

        self._run(batches[0], trace)
        self.blocks = list(self._fingerprints)

    def new_stream(self) -> Stream:
        return [{} for _ in self.batches]

    def fetch(self, tensor: Tensor) -> Tensor:
        data = self._source(tensor)
        return data if self._device is None else data.to(self._device)

    def resident(self, block: nn.Module) -> contextlib.AbstractContextManager[None]:
        return substituted(block, self.fetch)

    def verify(self, original: Stream, block: nn.Module) -> bool:
        """Whether blocks can still be skipped: `block` must give what it gave in the whole, `original` model."""
        if not self.skips:
            return False
        try:
            found = _fingerprint(self.run(original, 0, block))
        except Exception:  # It may miss what a skipped block would have left. Any other error comes again.
            found = math.nan
        if not math.isclose(found, self._fingerprints[block], rel_tol=1e-3):
            self.skips = False
            warnings.warn(
                f"A {type(block).__name__} depends on more than the results of the block before it, or gives NaN. "
                "From there on, each block reruns all earlier ones, which is slow.",
                stacklevel=2,
            )
        return self.skips

    def run(self, stream: Stream, index: int, block: nn.Module, *, finish: bool = False) -> Any:
        """The result of a resident `block` for one batch, or None if the model does not call it.

        `finish` records it in the stream, in place of the results that went into the block.
        """
        recorded, seen = stream[index] if self.skips else {}, set()
        copies: list[tuple[Tensor, Tensor]] = []

        def hand_out(tensor: Tensor) -> Tensor:
            is_spent = tensor.ndim and not any(tensor.stride())
            copies.append((tensor, _spent(tensor, self._device) if is_spent else tensor.to(self._device, copy=True)))
            return copies[-1][1]

        def step(current: nn.Module, compute: Callable[[], Any], inputs: Any) -> Any:
            if current is block:
                result = compute()
                if finish:
                    given = set(map(id, tensors_in(inputs)))
                    used = {id(kept) for kept, copy in copies if id(copy) in given}
                    for earlier, kept in recorded.items():
                        recorded[earlier] = map_tensors(lambda each: _spent(each) if id(each) in used else each, kept)
                    recorded[block] = map_tensors(lambda each: each.to(self.home), result)
                raise Arrived(result)
            if current in recorded and current not in seen:
                seen.add(current)
                return map_tensors(hand_out, recorded[current])
            with self.resident(current):
                return compute()

        try:
            self._run(self.batches[index], step)
        except Arrived as arrived:
            return arrived.args[0]
        return None

    @torch.no_grad()
    def _run(self, batch: Batch, step: Callable[..., Any]) -> None:
        """Call the model, with `step(block, compute, inputs)` in place of each outermost call of a block."""
        inside = False

        def call(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            nonlocal inside
            if inside:
                return forward(*args, **kwargs)
            inside = True
            try:
                return step(block, lambda: forward(*args, **kwargs), (args, kwargs))
            finally:
                inside = False

        with intercepted(self._candidates, call):
            batch.run(self._model, self._device)
