"""Which parameters share a launch. With many small ones this outlasts the GPU's work, so the loops are `map`s."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from .._torch.sharding import in_process_group, is_sharded, layout
from ..ops.optim_plan import identity
from .manager import Config

_grad = attrgetter("grad")


class Members(NamedTuple):
    """Parameters of one group, with their positions in it."""

    gindex: int
    pindices: Sequence[int]
    params: list[Tensor]
    grads: list[Tensor]
    states: list[Config]

    @property
    def position(self) -> tuple[int, int]:
        return self.gindex, self.pindices[0]

    def select(self, items: Sequence[int]) -> "Members":
        return Members(self.gindex, *(_take(column, items) for column in self[1:]))


def with_gradients(groups: Sequence[Config], state: Mapping[Tensor, Config]) -> list[Members] | None:
    """Each group's parameters that have a gradient. None if one is listed twice, which no launch may update."""
    found = []
    for gindex, group in enumerate(groups):
        params = group["params"]
        grads = list(map(_grad, params))
        pindices: Sequence[int] = range(len(params))
        if any(map(is_, grads, repeat(None))):
            present = list(map(is_not, grads, repeat(None)))
            pindices, params, grads = (list(compress(column, present)) for column in (pindices, params, grads))
        if params:
            found.append(Members(gindex, pindices, params, grads, []))
    count, states = sum(len(each.params) for each in found), iter(state.values())
    # The state is usually in this very order, which saves looking it up.
    if count != len(state) or not all(map(is_, chain(*(each.params for each in found)), state)):
        identities = list(map(identity, chain(*(each.params for each in found))))
        if len(set(identities)) < count:
            return None
        states = map(defaultdict(dict, zip(map(identity, state), states, strict=True)).__getitem__, identities)
    for each in found:
        each.states.extend(islice(states, len(each.params)))
    return found


def split(members: Members, keys: Iterable[str], overrides: Iterable[Config] | None) -> list[Members]:
    """By device, by which of `keys` the state has, by sharding and by overrides."""
    traits: list[list[Hashable]] = [list(map(Tensor.get_device, members.params))]
    traits += [[key in state for state in members.states] for key in keys]
    if in_process_group() and any(map(is_sharded, set(map(type, members.params)))):
        traits.append(list(map(layout, members.params)))
    if overrides is not None:
        traits.append([(*override, *map(id, override.values())) for override in overrides])
    if not (traits := [trait for trait in traits if trait.count(trait[0]) < len(trait)]):
        return [members]
    batches = defaultdict(list)
    for item, key in enumerate(traits[0] if len(traits) == 1 else zip(*traits, strict=True)):
        batches[key].append(item)
    return list(map(members.select, batches.values()))


def _take(column: Sequence[Any], items: Sequence[int]) -> list[Any]:
    return list(itemgetter(*items)(column)) if len(items) > 1 else [column[items[0]]]
