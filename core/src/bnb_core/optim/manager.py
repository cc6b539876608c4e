"""Optimizer settings for single parameters."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..functional.singleton import Singleton

Config = dict[str, Any]


class GlobalOptimManager(Singleton):
    """Overrides settings such as `optim_bits` or `lr` for some parameters, in whichever optimizer they are.

    It keeps no parameter or module alive.
    """

    def initialize(self) -> None:
        """Forget all overrides."""
        self.pid2config: dict[int, Config] = {}
        self.index2config: dict[tuple[int, int], Config] = {}
        self._index2shape: dict[tuple[int, int], torch.Size] = {}
        self._module2configs: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Config]]
        self._module2configs = weakref.WeakKeyDictionary()

    @property
    def module_weight_config_triple(self) -> list[tuple[torch.nn.Module, str, Config]]:
        return [(module, *item) for module, configs in self._module2configs.items() for item in configs.items()]

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Attach `key` and `value`, or all of `key_value_dict`, to these parameter objects."""
        if (key is None) == (key_value_dict is None):
            raise ValueError("Pass either key and value, or key_value_dict")
        for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
            if id(parameter) not in self.pid2config:
                self.pid2config[id(parameter)] = {}
                # Otherwise the next object at that address would inherit the settings.
                weakref.finalize(parameter, self.pid2config.pop, id(parameter), None)
            self.pid2config[id(parameter)].update({key: value} if key is not None else key_value_dict or {})

    def register_parameters(self, params: Iterable[Tensor] | Iterable[Config]) -> None:
        """Copy the overrides of `params` to their positions, where they outlive the parameter objects.

        Pass what the optimizer will get.
        """
        items: list[Any] = list(params)
        for gindex, group in enumerate(items if items and isinstance(items[0], dict) else [{"params": items}]):
            members = group["params"]
            for pindex, parameter in enumerate([members] if isinstance(members, Tensor) else members):
                if id(parameter) in self.pid2config:
                    self.index2config[gindex, pindex] = self.pid2config[id(parameter)]
                    self._index2shape[gindex, pindex] = parameter.shape

    def register_module_override(self, module: torch.nn.Module, param_name: str, config: Mapping[str, Any]) -> None:
        """Override settings for whatever parameter `module` has under that name at an optimizer's first step."""
        self._module2configs.setdefault(module, {}).setdefault(param_name, {}).update(config)

    def config_at(self, position: tuple[int, int], parameter: Tensor) -> Config:
        """The override registered for a position, unless a parameter of another shape shows it is another model's."""
        config = self.index2config.get(position, {})
        return config if not config or self._index2shape.get(position, parameter.shape) == parameter.shape else {}
