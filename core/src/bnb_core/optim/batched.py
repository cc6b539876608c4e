"""Optimizers that follow one of the update rules, a whole group of parameters at a time."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._torch.sharding import is_sharded, local, shard_like, sum_over_shards
from ..backends.cuda.optim.launch import Plan
from ..formats.optimizer_step import Batch, Rule, Settings
from ..ops import optim as ops
from ..ops.optim import Update, find_rule
from ..ops.optim_checks import check_dense
from .base import ARGS_DEFAULTS, MockArgs, Optimizer8bit
from .checkpoint import TENSOR_KEYS, conform
from .manager import Config
from .members import Lineup, Members, split
from .moments import as_moments, from_moments, has_moments, is_flattened
from .options import EXTRA_DEFAULTS, check_options, parse_betas, settings_from, uses_8bit
from .resharding import has_runs, joined_state, local_state
from .step_counts import refuse_capture

_PER_PARAMETER = "update_step", "get_config", "prefetch_state"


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
        self._lineup: Lineup | None = None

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
        members = Members(gindex, [pindex], [p], [p.grad], [self.state[p]])
        update = ops.prepare(*self._batch(group, members), self._plans.get((gindex, pindex)))
        self._plans[gindex, pindex] = update.plan
        _run(update, members)

    def _update(self, grads: Sequence[Mapping[int, Tensor]]) -> None:
        self._lineup, groups = None, self.param_groups
        # One launch must not update a parameter twice.
        repeats = any(len(set(map(id, group["params"]))) < len(group["params"]) for group in groups)
        if repeats or self._replaces(*_PER_PARAMETER):
            super()._update(grads)
            return
        batches = [each for gindex, group in enumerate(groups) for each in self._batches(gindex, group, grads[gindex])]
        # Everything is checked before anything changes.
        updates = [
            ops.prepare(*self._batch(groups[each.gindex], each), self._plans.get(each.position)) for each in batches
        ]
        self._plans = {each.position: update.plan for each, update in zip(batches, updates, strict=True)}
        for update, members in zip(updates, batches, strict=True):
            _run(update, members)
        # A plan sees only the local part of a sharded parameter.
        if all(self._plans.values()) and not self._has_overrides and not any(is_sharded(b.params[0]) for b in batches):
            self._lineup = Lineup(groups, self.state, batches)

    def _step_as_before(self) -> bool:
        if self._lineup is None or self._has_overrides or self._replaces(*_PER_PARAMETER):
            return False
        groups = self.param_groups
        if (batches := self._lineup.find(groups, self.state, self._rule.book_keys)) is None:
            return False
        found = (ops.repeat(*self._batch(groups[each.gindex], each), self._plans[each.position]) for each in batches)
        if len(updates := list(filter(None, found))) < len(batches):
            return False
        for update, members in zip(updates, batches, strict=True):
            _run(update, members)
        return True

    @property
    def _has_overrides(self) -> bool:
        return bool(self._overrides or self.mng.pid2config or self.mng.index2config)

    def _batches(self, gindex: int, group: Config, grads: Mapping[int, Tensor]) -> Iterator[Members]:
        """A group's parameters that have gradients, each with state, in batches that can share a launch."""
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
        overrides = map(self._override, zip(repeat(gindex), pindices), params) if self._has_overrides else None
        return split(Members(gindex, pindices, params, list(grads.values()), states), self._rule.book_keys, overrides)

    def _batch(self, group: Config, members: Members) -> tuple[Settings, Batch]:
        gindex, pindices, params, grads, states = members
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


def _run(update: Update, members: Members) -> None:
    update.run()
    for state, step in zip(members.states, update.batch.steps, strict=True):
        state["step"] = step
