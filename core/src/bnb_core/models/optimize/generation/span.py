"""A run of tokens that one recorded step serves."""

from typing import Any

import torch
from torch import Tensor

from .cache import FixedCache
from .replay import Replayer

# The tensors of a step, but for its mask. All but the first go up by one from each token to the next.
TOKENS, COUNTERS, MASK = "input_ids", ("position_ids", "cache_position"), "attention_mask"
Arguments = dict[str, Any]


def form_of(arguments: Arguments) -> Arguments:
    """What stays the same from token to token."""
    form = {name: (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for name, x in arguments.items()}
    return form | {MASK: arguments.get(MASK) is None}


class Span:
    """It owns the step's inputs. It may start a step on a guess of the next ones, and checks that guess afterwards."""

    def __init__(self, arguments: Arguments, cache: FixedCache, replayer: Replayer) -> None:
        self.form, self.cache, self.replayer = form_of(arguments), cache, replayer
        tokens, mask = arguments[TOKENS], arguments.get(MASK)
        self.inputs = {name: x.clone() for name, x in arguments.items() if isinstance(x, Tensor) and name != MASK}
        self._mask = (tokens if mask is None else mask).new_ones(len(tokens), cache.end)
        self.arguments = arguments | self.inputs | {MASK: self._mask}
        # While a step runs on a guess: the versions of the cache that it reads.
        self._ahead: list[int] | None = None
        self._fill(arguments)

    @property
    def has_room(self) -> bool:
        return self.cache.length < self.cache.end

    def _pairs(self, arguments: Arguments) -> list[tuple[Tensor, Tensor]]:
        pairs = [(own, arguments[name]) for name, own in self.inputs.items()]
        if (mask := arguments.get(MASK)) is not None:
            pairs.append((self._mask[:, : self.cache.length + 1], mask))
        return pairs

    def _fill(self, arguments: Arguments) -> None:
        for own, given in self._pairs(arguments):
            own.copy_(given)

    def run_ahead(self, tokens: Tensor) -> None:
        """Start the step that follows if these are the next tokens."""
        own = self.inputs[TOKENS]
        if self.has_room and not self._ahead and tokens.shape == own.shape:
            own.copy_(tokens)
            self.replayer.start()
            self._ahead = self.cache.versions()

    def logits(self, arguments: Arguments) -> Tensor:
        """Those of the next token, which joins the cache."""
        if self._ahead != self.cache.versions() or not all(torch.equal(*pair) for pair in self._pairs(arguments)):
            self.replayer.wait()
            self._fill(arguments)
            self.replayer.start()
        self._ahead = None
        self.replayer.wait()
        self.cache.accept()
        self.cache.count()
        for name in COUNTERS:
            if name in self.inputs:
                self.inputs[name] += 1
        return self.replayer.result()
