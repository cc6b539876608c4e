"""What every optimizer shares, whatever its update: overrides, state placement, saving and loading."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._torch.sharding import local
from ..formats.codebooks import shared_book
from ..formats.optimizer_step import COUNTER_KEY
from ..functional.paging import GlobalPageManager, prefetch_tensor
from ..ops.optim_checks import check_dense
from .checkpoint import TENSOR_KEYS, flatten, nest
from .manager import Config, GlobalOptimManager
from .storage import Storage, is_paged

ARGS_DEFAULTS = {"optim_bits": 32, "min_8bit_size": 4096, "max_unorm": 0.0, "skip_zeros": False}


class MockArgs:
    """The entries of a dictionary, as attributes."""

    def __init__(self, initial_data: Mapping[str, Any]) -> None:
        vars(self).update(initial_data)


class Optimizer8bit(torch.optim.Optimizer):
    """Steps each parameter that has a gradient through `init_state` and `update_step`, which a subclass provides."""

    args: Any

    def __init__(self, params: ParamsT, defaults: Config, optim_bits: int = 32, is_paged: bool = False) -> None:
        vars(self).setdefault("args", MockArgs({**ARGS_DEFAULTS, "optim_bits": optim_bits}))
        self.is_paged = is_paged
        self._overrides: dict[tuple[int, int], Config] = {}
        self.initialized = False
        self._attach()
        super().__init__(params, defaults)

    def _attach(self) -> None:
        """Make what is neither saved nor copied."""
        self.mng = GlobalOptimManager.get_instance()
        self.page_mng = GlobalPageManager.get_instance()
        self.name2qmap: dict[str, Tensor] = {}
        self.fill_qmap()
        self._storage = Storage(self.is_paged)

    def fill_qmap(self) -> None:
        for name, book in (("dynamic", "signed"), ("udynamic", "unsigned")):
            self.name2qmap[name] = shared_book(book, torch.device("cpu")).clone()

    def add_param_group(self, param_group: Config) -> None:
        super().add_param_group(param_group)
        self.initialized = False

    def _positions(self) -> dict[tuple[int, int], Tensor]:
        return {(g, i): p for g, group in enumerate(self.param_groups) for i, p in enumerate(group["params"])}

    def check_overrides(self) -> None:
        """Look up which of this optimizer's parameters the manager's module overrides mean."""
        positions = {id(p): position for position, p in self._positions().items()}
        for module, name, config in self.mng.module_weight_config_triple:
            if position := positions.get(id(getattr(module, name, None))):
                self._overrides[position] = {**self._overrides.get(position, {}), **config}

    def _override(self, position: tuple[int, int], p: Tensor) -> Config:
        by_identity = self.mng.pid2config.get(id(p), {})
        return {**self.mng.config_at(position, p), **self._overrides.get(position, {}), **by_identity}

    def _group_config(self, group: Config) -> Config:
        config = {name: getattr(self.args, name, default) for name, default in ARGS_DEFAULTS.items()}
        return config | {name: value for name, value in group.items() if name not in ("params", "param_names")}

    def get_config(self, gindex: int, pindex: int, group: Config) -> Config:
        """One parameter's options: its overrides, then its group's, then `args`."""
        return self._group_config(group) | self._override((gindex, pindex), group["params"][pindex])

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Zeros in the shape of `p`, or of this process's shard of it, paged if this optimizer is."""
        return self._storage.empty(p, "state1", local(p).shape, dtype).zero_()

    def to_gpu(self) -> None:
        """Move state to where its parameter is."""
        for p in self._positions().values():
            for key, value in (state := self.state.get(p, {})).items():
                is_own = key in (*TENSOR_KEYS, COUNTER_KEY) and isinstance(value, Tensor)
                if is_own and not self._storage.holds(p, key, value):
                    state[key] = self._storage.copy(p, key, value)

    def prefetch_state(self, p: Tensor) -> None:
        for value in self.state[p].values() if self.is_paged else ():
            if is_paged(value):
                prefetch_tensor(value)

    def init_state(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define init_state")

    def update_step(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update_step")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` does, which is called first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # The step is a few launches already, so there is nothing to compile.
        (torch.compiler.disable(self._step) if torch.compiler.is_compiling() else self._step)()
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        if not self.initialized:
            self.check_overrides()
            self.to_gpu()
            self.initialized = True
        self._update()

    def _update(self) -> None:
        stepping = {position: (p, p.grad) for position, p in self._positions().items() if p.grad is not None}
        check_dense(grad for _, grad in stepping.values())
        for (gindex, pindex), (p, _) in stepping.items():
            if not self.state[p]:
                self.init_state(self.param_groups[gindex], p, gindex, pindex)
            self.prefetch_state(p)
            self.update_step(self.param_groups[gindex], p, gindex, pindex)

    def _saved(self, p: Tensor, state: Config) -> Config:
        return nest(state)

    def state_dict(self) -> Config:
        def pack(_: object, packed: Config) -> None:
            params = dict(zip(_saved_ids(packed), self._positions().values(), strict=True))
            for key in packed["state"].keys() & params:
                packed["state"][key] = self._saved(params[key], _snapshot(packed["state"][key]))

        # As a hook, this runs before the user's own, which so see the stored format.
        with self.register_state_dict_post_hook(pack, prepend=True):
            return super().state_dict()

    def _conform(self, position: tuple[int, int], p: Tensor, state: Config) -> Config:
        """A flat saved state as `update_step` needs it. Raises `ValueError` if it cannot be."""
        return state

    def _conform_group(self, saved: Config, own: Config) -> Config:
        return saved

    def load_state_dict(self, state_dict: Config, move_to_device: bool = True) -> None:
        """Load a copy, without casting. Unless `move_to_device`, tensors stay where they are until the next step."""
        tensors: dict[Tensor, dict[str, Tensor]] = {}

        def copy(p: Tensor, name: str, tensor: Tensor) -> Tensor:
            if move_to_device:
                return self._storage.copy(p, name, tensor)
            return tensor.detach().clone(memory_format=torch.contiguous_format)

        def take(_: object, saved: Config) -> Config | None:
            if [len(g["params"]) for g in saved["param_groups"]] != [len(g["params"]) for g in self.param_groups]:
                return None  # torch refuses it
            if not self.initialized:
                self.check_overrides()  # they decide the width of state that was saved without one
            rest = dict(saved["state"])
            for key, (position, p) in dict(zip(_saved_ids(saved), self._positions().items(), strict=True)).items():
                if rest.get(key, {}) != {}:
                    # torch.distributed.checkpoint puts what is not a tensor, such as `step`, under the key as text.
                    as_text = rest.pop(str(key), {}) if isinstance(key, int) else {}
                    try:
                        rest[key] = state = self._conform(position, p, flatten(rest[key]) | as_text)
                    except ValueError as error:
                        raise ValueError(f"Cannot load the optimizer state of parameter {key}: {error}") from None
                    own = {name: state.pop(name) for name in TENSOR_KEYS if isinstance(state.get(name), Tensor)}
                    tensors[p] = {name: copy(p, name, tensor) for name, tensor in own.items()}
            try:
                groups = list(map(self._conform_group, saved["param_groups"], self.param_groups))
            except (ValueError, NotImplementedError) as error:
                raise ValueError(f"Cannot load the optimizer state of a group: {error}") from None
            return {**saved, "state": rest, "param_groups": groups}

        def put_back(_: object) -> None:
            for p, own in tensors.items():
                self.state[p].update(own)

        # torch would cast the tensors to the parameter's dtype, so they go round it, inside the user's hooks.
        with self.register_load_state_dict_pre_hook(take), self.register_load_state_dict_post_hook(put_back, True):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> Config:
        if not self.initialized:
            self.check_overrides()  # a copy's parameters belong to no module that the manager knows
        overrides = {at: found for at, p in self._positions().items() if (found := self._override(at, p))}
        state = defaultdict(dict, {p: _snapshot(state) for p, state in self.state.items()})
        own = {"state": state, "args": self.args, "is_paged": self.is_paged, "_overrides": overrides}
        return super().__getstate__() | own

    def __setstate__(self, state: Config) -> None:
        """Runs on unpickling and on copying, and at the end of `load_state_dict`."""
        super().__setstate__(state)
        vars(self).setdefault("_overrides", {})
        if not hasattr(self, "_storage"):
            self._attach()
        self.initialized = False


def _snapshot(state: Config) -> Config:
    """State with its true step, and without paging tags, which would be false of a copy."""
    state = {key: value.detach() if is_paged(value) else value for key, value in state.items()}
    if COUNTER_KEY in state:
        state["step"] += int(state.pop(COUNTER_KEY))
    return state


def _saved_ids(state_dict: Config) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]
