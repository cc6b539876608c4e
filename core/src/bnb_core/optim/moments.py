"""Saves state in float32, for parameters of `FullyShardedDataParallel`.

That wrapper gathers and reshards only state tensors that have one dtype and an element for each of the parameter's.
It would hand anything else, such as one process's scales, to every process.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.sharding import local, shard_like
from ..backends.reference.optim import EncodedState
from ..formats.optimizer_step import Rule
from .checkpoint import TENSOR_KEYS, describe

_KEYS = "moment1", "moment2", "moment3"


def is_flattened(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def has_moments(state: Mapping[str, Any]) -> bool:
    return _KEYS[0] in state


def _slots(state: Mapping[str, Any], rule: Rule) -> Iterator[tuple[str, Tensor, EncodedState | None]]:
    """For each of the rule's states: its saved name, its tensor, and what decodes that if it has 8 bits."""
    for key, (number, half) in zip(_KEYS, rule.slots, strict=False):
        index = half if rule.states == 3 and number == 1 else ...
        values, scales = state[f"state{number}"][index], state.get(f"absmax{number}")
        encoded = None if scales is None else EncodedState(values.view(-1), scales[index], state[f"qmap{number}"])
        yield key, values, encoded


def as_moments(state: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    saved = {key: value for key, value in state.items() if key not in TENSOR_KEYS}
    for key, values, encoded in _slots(state, rule):
        saved[key] = values if encoded is None else encoded.load().view(values.shape)
    return saved


def from_moments(saved: Mapping[str, Any], rule: Rule, param: Tensor, books: Sequence[Tensor]) -> dict[str, Any]:
    """State for this process's part of `param`, in 8 bits if there are `books`."""
    if saved.keys() & _KEYS != set(_KEYS[: rule.states]):
        raise ValueError(f"it holds {', '.join(saved)}; load it into the kind of optimizer that saved it")
    state = {key: value for key, value in saved.items() if key not in _KEYS}
    state |= {key: book.to(param.device) for key, book in zip(rule.book_keys, books, strict=False)}
    for key, (shape, dtype) in rule.state_layout(local(param).shape, bool(books)).items():
        state[key] = torch.empty(shape, dtype=dtype, device=param.device)
    for key, values, encoded in _slots(state, rule):
        moment = saved[key]
        if not isinstance(moment, Tensor) or moment.shape != param.shape or moment.dtype is not torch.float32:
            raise ValueError(
                f"its {key} is {describe(moment)}, but must be torch.float32 of shape {tuple(param.shape)}; "
                "load it through torch.distributed.checkpoint.state_dict, for the model that it was saved with"
            )
        moment = shard_like(moment, param).to(param.device)
        if encoded is None:
            values.copy_(moment)
        elif moment.numel():
            encoded.store(moment.flatten())
    return state
