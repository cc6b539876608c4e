"""Optimizers that follow one of the update rules, a whole group of parameters at a time."""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..cuda.optim import Plan
from ..ops import optim as ops
from ..ops.optim import Update, find_rule
from ..ops.optim_checks import check_dense
from ..optimizer_step import Batch, Rule, Settings
from ..sharding import is_sharded, layout, local, shard_like, sum_over_shards
from .base import ARGS_DEFAULTS, MockArgs, Optimizer8bit
from .checkpoint import TENSOR_KEYS, conform
from .manager import Config
from .moments import as_moments, from_moments, has_moments, is_flattened
from .options import EXTRA_DEFAULTS, check_options, parse_betas, settings_from, uses_8bit
from .resharding import has_runs, joined_state, local_state
from .step_counts import refuse_capture

_grad = attrgetter("grad")
_PER_PARAMETER = "update_step", "get_config", "prefetch_state"


class _Members(NamedTuple):
    """Parameters of one group that can share a launch."""

    pindices: list[int]
    params: list[Tensor]
    grads: list[Tensor]
    states: list[Config]


class RuleOptimizer(Optimizer8bit):
    """Updates in batches, unless a subclass replaces one of the methods that expect a call for each parameter."""

    def __init__(
        self, optimizer_name: str, params: ParamsT, defaults: Config, args: Any, is_paged: bool, **options: Any
    ) -> None:
        self.optimizer_name = optimizer_name
        self.args = MockArgs({name: options[name] for name in ARGS_DEFAULTS}) if args is None else args
        defaults |= {name: options[name] for name, usual in EXTRA_DEFAULTS.items() if options.get(name, usual) != usual}
        defaults["betas"] = parse_betas(defaults["betas"])
        check_options(self._rule, self._group_config(defaults))
        super().__init__(params, defaults, is_paged=is_paged)

    @property
    def _rule(self) -> Rule:
        return find_rule(self.optimizer_name)

    def _forget_steps(self) -> None:
        super()._forget_steps()
        self._plans: dict[tuple[int, int], Plan | None] = {}
        # For each group, the positions in each batch of the last step. None if that cannot be repeated.
        self._last_batches: list[list[list[int]]] | None = None

    def __getstate__(self) -> Config:
        return super().__getstate__() | {"optimizer_name": self.optimizer_name}

    def __setstate__(self, state: Config) -> None:
        if "args" not in state and not hasattr(self, "args"):
            state = self._class_settings() | state
        super().__setstate__(state)
        for group in self.param_groups:
            for name in self.defaults.keys() & EXTRA_DEFAULTS.keys():
                group.setdefault(name, self.defaults[name])

    @classmethod
    def _class_settings(cls) -> Config:
        """What a pickle made by bitsandbytes leaves out."""
        construct: Any = cls
        needs_arguments = inspect.signature(cls).parameters["lr"].default is inspect.Parameter.empty
        blank = construct([torch.zeros(1)], **({"lr": 0, "momentum": 0.5} if needs_arguments else {}))
        return {name: getattr(blank, name) for name in ("args", "is_paged", "optimizer_name")}

    def add_param_group(self, param_group: Config) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else
            check_options(self._rule, self._group_config(self.defaults | param_group))
        super().add_param_group(param_group)

    def _replaces(self, *methods: str) -> bool:
        return any(getattr(getattr(self, m), "__func__", None) is not getattr(RuleOptimizer, m) for m in methods)

    def _saved(self, p: Tensor, state: Config) -> Config:
        # Sharded state is not nested, since torch's tools are to reshard it.
        if state and is_sharded(p):
            return joined_state(state, self._rule, p)
        return as_moments(state, self._rule) if state and is_flattened(p) else super()._saved(p, state)

    def _conform(self, position: tuple[int, int], p: Tensor, state: Config) -> Config:
        if has_moments(state):
            books = self._books(self.get_config(*position, self.param_groups[position[0]]), p)
            return conform(from_moments(state, self._rule, p, books), self._rule, local(p).shape)
        if is_sharded(p) or has_runs(state, self._rule):
            return local_state(state, self._rule, p)
        if self._replaces("init_state"):
            return state
        shape = p.shape
        # Entries of its own show that a subclass may be updating something else, such as a projection of `p`.
        if state.keys() - {"step", *TENSOR_KEYS} and isinstance(state.get("state1"), Tensor):
            shape = state["state1"].shape[self._rule.states == 3 :]
        return conform(state, self._rule, shape)

    def _books(self, config: Config, p: Tensor) -> list[Tensor]:
        """The code books of new state, of which 32-bit state has none."""
        eight_bit = uses_8bit(config) and p.numel() >= config["min_8bit_size"]
        return [self.name2qmap["dynamic"], self.name2qmap["udynamic"]] if eight_bit else []

    @torch.no_grad()
    def init_state(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        """Give `p` zero state. Its bit width stays as it is chosen here."""
        config = self.get_config(gindex, pindex, group)
        books = self._books(config, p)
        forms = self._rule.state_layout(local(p).shape, bool(books))
        state: Config = {key: self._storage.empty(p, key, *form).zero_() for key, form in forms.items()}
        for key, book in zip(self._rule.book_keys, books, strict=False):
            state[key] = self._storage.copy(p, key, book)
        if config["max_unorm"] > 0:
            state["unorm_vec"] = _new_unorm(p)
        self.state[p].update(step=0, **state)

    @torch.no_grad()
    def update_step(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        """Take one step for `p` alone."""
        if p.grad is None:
            raise ValueError("update_step needs a parameter that has a gradient")
        check_dense([p.grad])
        self._step_counts.reserve([p])
        update, states = self._prepare(gindex, group, _Members([pindex], [p], [p.grad], [self.state[p]]))
        self._plans[gindex, pindex] = update.plan
        _run(update, states)

    def _update(self, grads: Sequence[Mapping[int, Tensor]]) -> None:
        # One launch must not update a parameter twice.
        repeats = any(len(set(map(id, group["params"]))) < len(group["params"]) for group in self.param_groups)
        self._last_batches = None
        if repeats or self._replaces(*_PER_PARAMETER):
            super()._update(grads)
            return
        # Everything is checked before anything changes.
        prepared = {
            (gindex, members.pindices[0]): self._prepare(gindex, group, members)
            for gindex, group in enumerate(self.param_groups)
            for members in self._batches(gindex, group, grads[gindex])
        }
        self._plans = {position: update.plan for position, (update, _) in prepared.items()}
        for update, states in prepared.values():
            _run(update, states)
        if all(self._plans.values()):
            self._last_batches = [[] for _ in self.param_groups]
            for (gindex, _), (update, _) in prepared.items():
                self._last_batches[gindex].append(list(update.batch.positions))

    def _step_as_before(self) -> bool:
        # With many small parameters, sorting them into batches takes longer than the GPU's work.
        last = self._last_batches
        if last is None or len(last) != len(self.param_groups) or self._has_overrides:
            return False
        if self._replaces(*_PER_PARAMETER):
            return False
        prepared = []
        for gindex, (group, batches) in enumerate(zip(self.param_groups, last, strict=True)):
            grads = list(map(_grad, group["params"]))
            if sum(map(is_not, grads, repeat(None))) != sum(map(len, batches)):
                return False
            for pindices in batches:
                if not (members := self._same_members(group, grads, pindices)):
                    return False
                if not (update := ops.repeat(*self._batch(gindex, group, members), self._plans[gindex, pindices[0]])):
                    return False
                prepared.append((update, members.states))
        for update, states in prepared:
            _run(update, states)
        return True

    def _same_members(self, group: Config, grads: list[Any], pindices: list[int]) -> _Members | None:
        """The parameters at these positions, or None if they differ in a way that a plan would not see."""
        params = group["params"]
        if pindices[-1] >= len(params):
            return None
        if len(pindices) < len(params):
            params, grads = (list(map(column.__getitem__, pindices)) for column in (params, grads))
        if any(map(is_, grads, repeat(None))) or is_sharded(params[0]):
            return None
        states = list(map(self.state.__getitem__, params))
        books = (
            map(is_, map(dict.get, states, repeat(key)), repeat(states[0].get(key))) for key in self._rule.book_keys
        )
        return _Members(pindices, params, grads, states) if all(states) and all(map(all, books)) else None

    @property
    def _has_overrides(self) -> bool:
        return bool(self._overrides or self.mng.pid2config or self.mng.index2config)

    def _batches(self, gindex: int, group: Config, grads: Mapping[int, Tensor]) -> Iterator[_Members]:
        """A group's parameters, split by device, storage, sharding and overrides. The `map`s save host time."""
        pindices = list(grads)
        params = list(map(group["params"].__getitem__, pindices))
        states = list(map(self.state.__getitem__, params))
        if not all(states):
            for pindex, p, state in zip(pindices, params, states, strict=True):
                if not state:
                    refuse_capture(p)
                    self.init_state(group, p, gindex, pindex)
            states = list(map(self.state.__getitem__, params))
            self._step_counts.reserve(params)

        traits: list[list[Hashable]] = [list(map(Tensor.get_device, params))]
        traits += [list(map(id, map(dict.get, states, repeat(key)))) for key in self._rule.book_keys]
        if any(map(is_sharded, set(map(type, params)))):
            traits.append(list(map(layout, params)))
        if self._has_overrides:
            overrides = map(self._override, zip(repeat(gindex), pindices), params)
            traits.append([(*override, *map(id, override.values())) for override in overrides])
        columns: tuple[list[Any], ...] = pindices, params, list(grads.values()), states
        if all(len(set(trait)) == 1 for trait in traits):
            yield _Members(*columns)
            return
        batches = defaultdict(list)
        for item, key in enumerate(zip(*traits, strict=True)):
            batches[key].append(item)
        for items in batches.values():
            yield _Members(*(list(map(column.__getitem__, items)) for column in columns))

    def _prepare(self, gindex: int, group: Config, members: _Members) -> tuple[Update, Sequence[Config]]:
        plan = self._plans.get((gindex, members.pindices[0]))
        return ops.prepare(*self._batch(gindex, group, members), plan), members.states

    def _batch(self, gindex: int, group: Config, members: _Members) -> tuple[Settings, Batch]:
        pindices, params, grads, states = members
        settings = settings_from(self._rule, self.get_config(gindex, pindices[0], group))
        counters = self._step_counts.counters(params)
        eight_bit = "qmap1" in states[0]
        keys = list(settings.rule.state_layout((), eight_bit))
        if settings.max_unorm > 0:
            keys.append("unorm_vec")
            for p, state in zip(params, states, strict=True):
                if "unorm_vec" not in state:
                    state["unorm_vec"] = _new_unorm(p)
        try:
            columns = {key: list(map(itemgetter(key), states)) for key in keys}
            books = [states[0][key] for key in settings.rule.book_keys if eight_bit]
            advance = 0 if counters else 1
            steps = [state["step"] + advance for state in states]
        except KeyError as error:
            raise ValueError(f"A parameter's state lacks {error}; clear it to start that parameter afresh") from None
        batch = Batch(params, grads, columns, books, steps, pindices, gindex, counters, self.is_paged)
        if is_sharded(params[0]):
            batch = batch._replace(
                params=list(map(local, params)),
                grads=list(map(shard_like, grads, params)),
                sum_over_shards=partial(sum_over_shards, params[0]),
            )
        return settings, batch


def _new_unorm(p: Tensor) -> Tensor:
    return torch.zeros(1, dtype=torch.float32, device=p.device)


def _run(update: Update, states: Sequence[Config]) -> None:
    update.run()
    for state, step in zip(states, update.batch.steps, strict=True):
        state["step"] = step
