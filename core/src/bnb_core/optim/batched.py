"""Optimizers that follow one of the update rules, a whole group of parameters at a time."""

import inspect
from collections.abc import Hashable
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._torch.sharding import is_sharded, local, shard_like, sum_over_shards
from ..backends import backend_for
from ..formats.optimizer_step import COUNTER_KEY, Batch, Rule, Settings
from ..ops import optim as ops
from ..ops.optim import find_rule
from ..ops.optim_checks import check_dense
from ..ops.optim_plan import Plan
from .base import ARGS_DEFAULTS, MockArgs, Optimizer8bit
from .checkpoint import TENSOR_KEYS, conform
from .foreign import conform_group, from_torch_state
from .manager import Config
from .members import Members, split, with_gradients
from .moments import as_moments, from_moments, has_moments, is_flattened
from .options import EXTRA_DEFAULTS, check_options, parse_betas, settings_from, uses_8bit
from .resharding import has_runs, joined_state, local_state
from .step_counts import StepCounts

_PER_PARAMETER = "update_step", "get_config", "prefetch_state"
_STEP = Optimizer8bit.step  # before torch wraps it


class RuleOptimizer(Optimizer8bit):
    """Updates in batches, unless a subclass replaces one of the methods that expect a call for each parameter."""

    def __init__(
        self, optimizer_name: str, params: ParamsT, defaults: Config, args: Any, is_paged: bool, **options: Any
    ) -> None:
        self.optimizer_name = optimizer_name
        self.args = MockArgs({name: options[name] for name in ARGS_DEFAULTS}) if args is None else args
        defaults |= {name: options[name] for name, usual in EXTRA_DEFAULTS.items() if options.get(name, usual) != usual}
        if "betas" in defaults:
            defaults["betas"] = parse_betas(defaults["betas"])
        check_options(self._rule, self._group_config(defaults))
        super().__init__(params, defaults, is_paged=is_paged)
        self._forget_steps()

    @property
    def _rule(self) -> Rule:
        return find_rule(self.optimizer_name)

    def _forget_steps(self) -> None:
        """Drop whatever was derived from earlier state."""
        self._plans: dict[Hashable, Plan] = {}
        self._planned = 0  # parameters in those plans
        self._step_counts = StepCounts()
        for device in {p.device for p in self.state if isinstance(p, Tensor)}:
            self._step_counts.keep_ready(device, len(self.state))

    def __getstate__(self) -> Config:
        return super().__getstate__() | {"optimizer_name": self.optimizer_name}

    def __setstate__(self, state: Config) -> None:
        if "args" not in state and not hasattr(self, "args"):
            state = self._class_settings() | state
        super().__setstate__(state)
        self._forget_steps()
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
        if has_moments(state := from_torch_state(state, self._rule)):
            books = self._books(self.get_config(*position, self.param_groups[position[0]]), p)
            return conform(from_moments(state, self._rule, p, books), self._rule, local(p).shape)
        if is_sharded(p) or has_runs(state, self._rule):
            return local_state(state, self._rule, p)
        if self._replaces("init_state"):
            return state
        shape = p.shape
        # A subclass that drives the step may update something else, such as a projection of `p`. The step checks it.
        drives = self._replaces("update_step") or inspect.unwrap(type(self).step) is not _STEP
        if (drives or state.keys() - {"step", *TENSOR_KEYS}) and isinstance(state.get("state1"), Tensor):
            shape = state["state1"].shape[self._rule.states == 3 :]
        return conform(state, self._rule, shape)

    def _conform_group(self, saved: Config, own: Config) -> Config:
        return conform_group(saved, own, self._group_config({}), self._rule)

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
            state["unorm_vec"] = self._new_unorm(p)
        self.state[p].update(step=0, **state)

    @torch.no_grad()
    def update_step(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        """Take one step for `p` alone."""
        if p.grad is None:
            raise ValueError("update_step needs a parameter that has a gradient")
        self._take([Members(gindex, [pindex], [p], [p.grad], [self.state[p]])], {gindex: group})

    def _update(self) -> None:
        groups = self.param_groups
        if self._replaces(*_PER_PARAMETER) or (stepping := with_gradients(groups, self.state)) is None:
            return super()._update()
        if not all(all(members.states) for members in stepping):
            check_dense(grad for members in stepping for grad in members.grads)
            for gindex, pindices, params, _, states in stepping:
                for pindex, p, state in zip(pindices, params, states, strict=True):
                    if not state:
                        self.init_state(groups[gindex], p, gindex, pindex)
                states[:] = map(self.state.__getitem__, params)
        overridden = self._overrides or self.mng.pid2config or self.mng.index2config
        keys, batches = ("qmap1", COUNTER_KEY) if self._step_counts.in_use else ("qmap1",), []
        for each in stepping:
            overrides = map(self._override, zip(repeat(each.gindex), each.pindices), each.params)
            batches += split(each, keys, overrides if overridden else None)
        self._take(batches, groups)

    def _take(self, batches: list[Members], groups: list[Config] | dict[int, Config]) -> None:
        """Every step ends here. All of it is checked before anything changes."""
        updates = [self._prepare(members, groups[members.gindex]) for members in batches]
        for update, members in zip(updates, batches, strict=True):
            self._run(update, members, groups[members.gindex])
            for state, step in zip(members.states, update.batch.steps, strict=True):
                state["step"] = step

    def _run(self, update: ops.Update, members: Members, group: Config) -> None:
        update.run()

    def _prepare(self, members: Members, group: Config) -> ops.Update:
        settings = settings_from(self._rule, self.get_config(*members.position, group))
        batch = self._batch(members, settings.rule, settings.max_unorm > 0)
        return self._plan((*members.position, bool(batch.counters)), settings, batch)

    def _plan(self, key: Hashable, settings: Settings, batch: Batch) -> ops.Update:
        update = ops.prepare(settings, batch, earlier := self._plans.get(key))
        if update.plan is not earlier:
            # Plans outlast the steps that skip their parameters, as those of an offloading trainer do, within bounds.
            self._planned += update.plan.size - (earlier.size if earlier else 0)
            if self._planned > 4 * len(self.state):
                self._plans, self._planned = {}, update.plan.size
            self._plans[key] = update.plan
        return update

    def _batch(self, members: Members, rule: Rule, clips: bool) -> Batch:
        gindex, pindices, params, grads, states = members
        if backend_for(params[0]).is_capturing(device := params[0].device):
            self._step_counts.hand_out(device, states)
        else:
            self._step_counts.keep_ready(device, len(self.state))
        eight_bit, counted = "qmap1" in states[0], COUNTER_KEY in states[0]
        keys = [*rule.state_layout((), eight_bit), *rule.book_keys * eight_bit, *[COUNTER_KEY] * counted]
        if clips:
            keys.append("unorm_vec")
            for p, state in zip(params, states, strict=True):
                if "unorm_vec" not in state:
                    state["unorm_vec"] = self._new_unorm(p)
        try:
            columns = {key: list(map(itemgetter(key), states)) for key in keys}
            advance = 0 if counted else 1
            steps = [state["step"] + advance for state in states]
        except KeyError as error:
            raise ValueError(f"A parameter's state lacks {error}; clear it to start that parameter afresh") from None
        if not is_sharded(params[0]):
            return Batch(params, grads, columns, steps, pindices, gindex, self.is_paged)
        shards = list(map(local, params)), list(map(shard_like, grads, params))
        return Batch(*shards, columns, steps, pindices, gindex, self.is_paged, partial(sum_over_shards, params[0]))

    def _new_unorm(self, p: Tensor) -> Tensor:
        return self._storage.empty(p, "unorm_vec", (1,), torch.float32).zero_()
