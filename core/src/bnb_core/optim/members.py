"""Which parameters share a launch. With many small ones this outlasts the GPU's work, so the loops are `map`s."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from .._torch.sharding import is_sharded, layout
from .manager import Config

_grad = attrgetter("grad")


class Members(NamedTuple):
    """Parameters of one group, with their positions in it."""

    gindex: int
    pindices: list[int]
    params: list[Tensor]
    grads: list[Tensor]
    states: list[Config]

    @property
    def position(self) -> tuple[int, int]:
        return self.gindex, self.pindices[0]


def _take(column: Sequence[Any], items: Sequence[int]) -> list[Any]:
    return list(itemgetter(*items)(column)) if len(items) > 1 else [column[items[0]]]


def _books(members: Members, key: str) -> Iterator[Tensor | None]:
    return map(dict.get, members.states, repeat(key))


def split(members: Members, book_keys: Sequence[str], overrides: Iterable[Config] | None) -> Iterator[Members]:
    """By device, code books, sharding and overrides."""
    traits: list[list[Hashable]] = [list(map(Tensor.get_device, members.params))]
    traits += [list(map(id, _books(members, key))) for key in book_keys]
    if any(map(is_sharded, set(map(type, members.params)))):
        traits.append(list(map(layout, members.params)))
    if overrides is not None:
        traits.append([(*override, *map(id, override.values())) for override in overrides])
    batches = defaultdict(list)
    for item, key in enumerate(zip(*traits, strict=True)):
        batches[key].append(item)
    for items in batches.values():
        yield Members(members.gindex, *(_take(column, items) for column in members[1:]))


class Lineup:
    """Where the members of a step's batches were, in their groups and in the state. It keeps none alive."""

    def __init__(self, groups: Sequence[Config], state: Mapping[Tensor, Config], batches: Sequence[Members]) -> None:
        slots = {id(p): slot for slot, p in enumerate(state)}
        self._places = [(each.gindex, each.pindices, [slots[id(p)] for p in each.params]) for each in batches]
        self._sizes = [len(state), *(len(group["params"]) for group in groups)]
        self._gradients = sum(len(each.params) for each in batches)

    def find(
        self, groups: Sequence[Config], state: Mapping[Tensor, Config], book_keys: Sequence[str]
    ) -> list[Members] | None:
        """The same batches, or None if something has changed that their plans would not notice."""
        if [len(state), *(len(group["params"]) for group in groups)] != self._sizes:
            return None
        grads = [list(map(_grad, group["params"])) for group in groups]
        if sum(sum(map(is_not, of_group, repeat(None))) for of_group in grads) != self._gradients:
            return None
        # Hashing a tensor is slow, so the state is read by position.
        keys, states, batches = list(state), list(state.values()), []
        for gindex, pindices, slots in self._places:
            params = _take(groups[gindex]["params"], pindices)
            members = Members(gindex, pindices, params, _take(grads[gindex], pindices), _take(states, slots))
            books = (map(is_, _books(members, key), repeat(members.states[0].get(key))) for key in book_keys)
            if (
                not all(map(is_, params, _take(keys, slots)))
                or any(map(is_, members.grads, repeat(None)))
                or not all(members.states)
                or not all(map(all, books))
            ):
                return None
            batches.append(members)
        return batches
