"""An optimizer step, a strip at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.optimizer_step import STATE_BLOCKSIZE, Addresses, Batch, Settings
from ...formats.scales import Scales
from ...formats.sizes import ceil_div
from .blocks import normalize, strips
from .blockwise import dequantize_8bit, nearest
from .optim_rules import ADVANCE, DECAYS_FIRST
from .stochastic import noise_key, round_stochastically


class _Floats(NamedTuple):
    values: Tensor

    def load(self) -> Tensor:
        return self.values

    def store(self, values: Tensor) -> None:
        self.values.copy_(values)


class EncodedState(NamedTuple):
    codes: Tensor
    absmax: Tensor
    book: Tensor

    def load(self) -> Tensor:
        values = torch.empty_like(self.codes, dtype=torch.float32)
        dequantize_8bit(self.codes, Scales(STATE_BLOCKSIZE, self.absmax), self.book, values)
        return values

    def store(self, values: Tensor) -> None:
        normalized, absmax = normalize(values, STATE_BLOCKSIZE)
        normalized = normalized[: len(values)]
        codes = nearest(normalized, self.book)
        # A negative value never rounds up to zero, so momentum keeps its direction.
        last_negative = ((self.book < 0).sum() - 1).to(torch.uint8)
        torch.where(normalized < 0, codes.minimum(last_negative), codes, out=self.codes)
        self.absmax.copy_(absmax)


class _Strip:
    """Elements `start` to `stop`, in row-major order, of one parameter of a batch, and where a step takes them."""

    def __init__(self, settings: Settings, batch: Batch, item: int, step: int, start: int, stop: int) -> None:
        self.stores: list[_Floats | EncodedState] = []
        count = batch.params[item].numel()
        for number, half in settings.rule.slots:
            state = batch.state[f"state{number}"][item].view(-1)[half * count :][start:stop]
            if batch.eight_bit:
                absmax = batch.state[f"absmax{number}"][item].view(-1, ceil_div(count, STATE_BLOCKSIZE))[half]
                blocks = slice(start // STATE_BLOCKSIZE, ceil_div(stop, STATE_BLOCKSIZE))
                self.stores.append(EncodedState(state, absmax[blocks], batch.state[f"qmap{number}"][item]))
            else:
                self.stores.append(_Floats(state))
        self.home, self.place = _locate(batch.params[item], start, stop)
        self.param = self.home[self.place].float()
        home, place = _locate(batch.grads[item], start, stop)
        gradient = home[place].float() * settings.gradient_scale

        decayed = gradient.add(self.param, alpha=settings.coupled_decay) if settings.coupled_decay else gradient
        before = [store.load() for store in self.stores]
        self.direction, self.states = ADVANCE[settings.rule.name](settings, step, decayed, *before)
        self.still: Tensor | None = None
        if batch.eight_bit and settings.rule.squares is not None:
            # A square that is not finite would become its block's scale, and spoil the other elements.
            overflows = self.states[settings.rule.squares].isinf()
            dropped = torch.where(gradient.isfinite(), overflows, settings.rule.states > 1)
            self._hold(dropped, [gradient.new_zeros(())] * len(before))
        if settings.skip_zeros:
            self._hold(gradient == 0, before)

    def _hold(self, where: Tensor, states: list[Tensor]) -> None:
        """Leave some elements of the parameter as they are, and give them these states."""
        self.still = where if self.still is None else self.still | where
        self.direction = self.direction.masked_fill(where, 0.0)
        self.states = [torch.where(where, held, new) for held, new in zip(states, self.states, strict=True)]

    def commit(self, param: Tensor) -> None:
        self.home[self.place] = param if self.still is None else torch.where(self.still, self.home[self.place], param)
        for store, state in zip(self.stores, self.states, strict=True):
            store.store(state)


def _locate(tensor: Tensor, start: int, stop: int) -> tuple[Tensor, slice | tuple[Tensor, ...]]:
    """A view of `tensor`, and the index into it that selects a strip."""
    if tensor.is_contiguous():
        return tensor.view(-1), slice(start, stop)
    return tensor, torch.unravel_index(torch.arange(start, stop, device=tensor.device), tensor.shape)


def clips_from(settings: Settings, batch: Batch, squares: Tensor) -> Tensor:
    """What scales each direction so that it is no longer than `max_unorm` times its parameter.

    `squares` has a row for each item, with the squared norms of the parameter and of the direction.
    """
    if batch.sum_over_shards is not None:
        squares = batch.sum_over_shards(squares)
    for unorm, square in zip(batch.state.get("unorm_vec", ()), squares[:, 1], strict=False):
        unorm.copy_(square)
    param_norm, norm = squares.sqrt().unbind(1)
    limit = settings.max_unorm * (param_norm if settings.param_norm < 0 else settings.param_norm) + settings.clip_slack
    return torch.where(norm > limit, limit / norm, 1.0)


def _squares(settings: Settings, batch: Batch, item: int, step: int) -> Tensor:
    param = batch.params[item]
    squares = param.new_zeros(2, dtype=torch.float32)
    for start, stop in strips(param, param.numel()):
        strip = _Strip(settings.for_norm, batch, item, step, start, stop)
        squares += torch.stack([strip.param.square().sum(), strip.direction.square().sum()])
    return squares


def step_numbers(batch: Batch) -> list[int]:
    """The number of this step for each item. It advances their counters."""
    steps = list(batch.steps)
    for item, counter in enumerate(batch.counters):
        steps[item] += int(counter.add_(1))
    return steps


@torch.no_grad()
def update(settings: Settings, batch: Batch) -> None:
    lr = float(settings.lr)
    kept = 1 - lr * settings.decoupled_decay
    steps = step_numbers(batch)
    clips = None
    if settings.max_unorm > 0:
        clips = clips_from(
            settings, batch, torch.stack([_squares(settings, batch, *each) for each in enumerate(steps)])
        )
    for item, (param, step) in enumerate(zip(batch.params, steps, strict=True)):
        step_size = lr if clips is None else lr * clips[item]
        seed = settings.rounding_seed if param.dtype is torch.bfloat16 else None
        between = param.dtype if seed is None else torch.float32
        for start, stop in strips(param, param.numel()):
            strip = _Strip(settings, batch, item, step, start, stop)
            if settings.rule.name in DECAYS_FIRST:
                moved = (strip.param * kept).to(between).float() - step_size * strip.direction
            else:
                moved = (strip.param - step_size * strip.direction).to(between).float() * kept
            if seed is not None:
                moved = round_stochastically(moved, start, noise_key(seed, batch.noise_id(item), step))
            strip.commit(moved.to(param.dtype))


class Step:
    """What `Backend.prepare_step` returns. A subclass may keep whatever it derives from the first batch, but no tensor.

    It is called for batches whose tensors have the forms (dtype, device, shape and strides) of that one, with the same
    keys, positions and group, under the same rule. Any address, step number or other setting may differ. Parameters
    and gradients may have any strides, and each pair its own dtype; state is contiguous.
    """

    def __init__(self, settings: Settings, batch: Batch) -> None:
        pass

    def __call__(self, settings: Settings, batch: Batch, addresses: Addresses) -> None:
        """Update the parameters and their state in place. `settings.lr` is a float, or a float32 on their device."""
        if batch.counters and batch.params[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "This optimizer's step has no kernel on this GPU, so it cannot be captured in a graph. Call step() "
                "outside the graph"
            )
        update(settings, batch)
