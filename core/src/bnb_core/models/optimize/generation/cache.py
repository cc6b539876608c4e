"""A cache of fixed addresses, which stands in for transformers' growing one for a number of tokens."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._torch.decoding import version_of

_MODULE = "transformers.cache_utils"
_LAYERS = "DynamicLayer", "DynamicSlidingWindowLayer"


def cache_obstacle(cache: Any) -> str | None:
    """Why a `FixedCache` cannot stand in for this one."""
    if (type(cache).__module__, type(cache).__name__) != (_MODULE, "DynamicCache"):
        return "there is no cache" if cache is None else f"the cache is a {type(cache).__name__}"
    if getattr(cache, "offloading", False) or not getattr(cache, "layers", None):
        return "the cache is offloaded, or has no layers"
    for layer in cache.layers:
        if type(layer).__module__ != _MODULE or type(layer).__name__ not in _LAYERS:
            return f"the cache has a {type(layer).__name__}"
        if layer.keys is None or layer.keys.ndim != 4 or layer.get_seq_length() != cache.get_seq_length():
            return "some layers keep nothing in the cache"
    return None


class Slot:
    """One layer's keys and values, and the place of the token at hand. A compiled block takes it for the cache.

    It never reads the layer's number, so that all blocks can share one graph.
    """

    def __init__(self, keys: Tensor, values: Tensor, place: Tensor) -> None:
        self.keys, self.values, self.place, self.updates = keys, values, place, 0

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates += 1
        key, value = key.to(self.keys.dtype), value.to(self.values.dtype)
        return self.keys.index_copy_(2, self.place, key), self.values.index_copy_(2, self.place, value)


class FixedCache:
    """Has `room` for more tokens. The original's layers become views of its memory, so nothing is held twice.

    A step reads its length on the device. It stores its token without counting it, so a step may be repeated.
    """

    is_compileable = True

    def __init__(self, original: Any, room: int) -> None:
        vars(self).update(vars(original))
        self.original = original
        self.length: int = original.get_seq_length()
        self.end: int = self.length + room
        # A layer with a sliding window has dropped this many tokens.
        self._dropped = [self.length - layer.keys.shape[2] for layer in original.layers]
        self._counts = sorted({0, *self._dropped})
        device = original.layers[0].keys.device
        self._places = torch.stack([torch.full((1,), self.length - n, device=device) for n in self._counts])
        # Each is aligned like any other tensor, or else it would be copied for every compiled block.
        self._places = self._places.repeat(1, 2)
        self.slots = []
        for layer, dropped in zip(original.layers, self._dropped, strict=True):
            with torch.inference_mode(False), torch.no_grad():  # or else they would have no `versions`
                held = [pad(each, (0, 0, 0, room)).contiguous() for each in (layer.keys, layer.values)]
            self.slots.append(Slot(held[0], held[1], self._places[self._counts.index(dropped), :1]))
            self._show(layer, self.slots[-1], dropped)
        self._shown = self._views()

    def _show(self, layer: Any, slot: Slot, dropped: int) -> None:
        count = end = self.length - dropped
        if layer.is_sliding:
            layer.cumulative_length = self.length
            count = end if getattr(layer, "record_past", False) else min(end, layer.sliding_window - 1)
        layer.keys, layer.values = slot.keys.narrow(2, end - count, count), slot.values.narrow(2, end - count, count)

    def _views(self) -> list[Tensor]:
        return [each for layer in self.original.layers for each in (layer.keys, layer.values)]

    def is_current(self, cache: Any) -> bool:
        """Whether `cache` is the original, and nobody has cropped, reordered or extended it."""
        return cache is self.original and [*map(id, self._views())] == [*map(id, self._shown)]

    def versions(self) -> list[int]:
        """They change when someone writes to the original's tensors."""
        return [*map(version_of, self._shown)]

    def count(self) -> None:
        """On the device, count the token that the last step stored."""
        self._places += 1

    def accept(self) -> None:
        """Show the original the token that the last step stores."""
        self.length += 1
        for layer, slot, dropped in zip(self.original.layers, self.slots, self._dropped, strict=True):
            self._show(layer, slot, dropped)
        self._shown = self._views()

    # What models ask of a cache

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.slots[layer_idx].update(key, value)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._places[0, 0]

    def get_mask_sizes(self, query: Any, layer_idx: int = 0) -> tuple[int, int]:
        return self.slots[layer_idx].keys.shape[2], self._dropped[layer_idx]


@functools.cache
def _like(kind: type) -> type[FixedCache]:
    return type(FixedCache.__name__, (FixedCache, kind), {})


def fixed(original: Any, room: int) -> FixedCache:
    """It is of the original's class too, which models check."""
    return _like(original.__class__)(original, room)
