"""Fills a model that transformers is loading with quantized weights.

The model keeps its own modules until everything else has been loaded, initialised and dispatched, since a model's
code for those steps expects them. Meanwhile each quantized weight waits here, and its module holds a stand-in.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..models.layer_formats import FourBit, experts_for, linear_for
from ..models.layer_search import as_rows, expert_projections
from ..models.methods import Format
from ..models.offloading import reclaim
from ..models.replacement import replace
from ..nn import Params4bit
from . import checkpoint
from .description import Plan


def _split(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


class Placing:
    def __init__(self, model: nn.Module, plan: Plan, search: bool = False) -> None:
        self.model, self.plan, self._search = model, plan, search
        self.shapes = {key: as_rows(_split(model, key)[0], model.get_parameter(key)).shape for key in plan}
        self.weights: dict[str, Any] = {}
        self.errors: list[str] = []
        # Under tensor parallelism, this process's part of a module's weights.
        self.shares: dict[str, Any] = {}

    def stored_bytes(self, key: str) -> float:
        form = self.plan[key]
        if isinstance(form, FourBit):
            return self.shapes[key].numel() * (0.5 + (1.02 if form.compress_statistics else 4) / form.blocksize)
        return self.shapes[key].numel() + 4 * self.shapes[key][0]

    def stand_in(self, key: str) -> None:
        """Give a weight's module something that takes no memory, and that transformers will not initialise."""
        module, name = _split(self.model, key)
        old = module.get_parameter(name)
        new = nn.Parameter(torch.zeros([1] * old.ndim, dtype=old.dtype, device="cpu"), requires_grad=False)
        vars(new)["_is_hf_initialized"] = True
        module._parameters[name] = new

    def quantize(self, key: str, weight: Tensor) -> None:
        """Take a floating-point weight. transformers would only log an error, so that waits for `finish`."""
        weight = as_rows(_split(self.model, key)[0], weight)
        try:
            if weight.shape != self.shapes[key]:
                raise ValueError(f"Its shape is {tuple(weight.shape)}, but the model's is {tuple(self.shapes[key])}")
            (form := self.plan[key]).check(weight)
            if self._search and isinstance(form, FourBit):
                self.weights[key] = self._own_part(key, Params4bit.from_packed(*Format.of(form).search(weight)))
            else:
                self.weights[key] = self._own_part(key, form.parameter(weight))
        except ValueError as error:
            self.errors.append(f"Cannot quantize {key}. {error}")
        self.stand_in(key)

    def _own_part(self, key: str, weight: Any) -> Any:
        if not (share := self.shares.get(key.rpartition(".")[0])):
            return weight
        from ..models.sharding.layers import share_of

        share.check(key, self.shapes[key], weight.blocksize)
        return share_of(weight, share)

    def read(self, groups: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Take every weight from a quantized checkpoint. Nothing is copied yet."""
        checkpoint.check_keys(self.plan, groups)
        for key, form in self.plan.items():
            module, name = _split(self.model, key)
            bias = "bias" if name == "weight" else f"{name}_bias"
            if module._parameters.get(bias) is not None and (bias := key.removesuffix(name) + bias) not in groups:
                raise ValueError(f"The quantized checkpoint lacks {bias}. Download it again, or quantize it again")
            self.weights[key] = checkpoint.read_weight(key, form, groups[key], self.shapes[key])

    def finish(self, devices: Mapping[str, Any] | None) -> None:
        """Replace the modules. With `devices`, by key, the weights are first copied there."""
        if self.errors:
            raise ValueError(self.errors[0])
        modules = defaultdict(list)
        for key in self.weights:
            modules[key.rpartition(".")[0]].append(key)
        for name, keys in modules.items():
            old, form = self.model.get_submodule(name), self.plan[keys[0]]
            is_linear = keys == [f"{name}.weight"]
            keys = keys if is_linear else [f"{name}.{stack}" for stack in expert_projections(old)]
            if missing := [key for key in keys if key not in self.weights]:
                raise ValueError(f"The checkpoint lacks {missing[0]}, but has the other weights of those experts")
            placement = reclaim(old)
            weights = [self.weights.pop(key) for key in keys]
            if devices is not None:
                parts = map(self._own_part, keys, weights)
                weights = [part.to(devices[key], copy=True) for key, part in zip(keys, parts, strict=True)]
            new: nn.Module
            if isinstance(form, FourBit) and not is_linear:
                new = experts_for(old, weights, form.compute_dtype)
            else:
                new = linear_for(old, form, weights[0])
            if share := self.shares.get(name):
                from ..models.sharding.splitting import parallel_module

                new = parallel_module(new, weights, share)
            replace(self.model, [name], {old: new})
            if placement:
                placement.apply(new)


def pattern_for(keys: Iterable[str]) -> str:
    """A short regular expression for these keys, with any numbers in them and any prefix."""
    generic = {re.sub(r"\d+", r"\\d+", re.escape(key)) for key in keys}
    return f"(^|\\.)({'|'.join(sorted(generic))})$"
