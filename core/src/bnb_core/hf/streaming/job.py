"""Quantizes a checkpoint from disk to disk."""

import copy
import dataclasses
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ...models.batches import read_batches
from ...models.calibration.blocks import calibrate
from ...models.conversion import convert, quantize
from ...models.evaluation import QUANTIZED, Evaluation, evaluate, stored_size
from ...models.layer_formats import FourBit, experts_for, layer_format, linear_for
from ...models.layer_search import dense_weights
from ...models.methods import Format, Rounded
from ...models.replay import intercepted, substituted
from .. import checkpoint as stored
from ..description import plain_entry, plan_of
from .original import COMPANIONS, TEMPLATES, Checkpoint, Original
from .shards import SCRATCH, Shards

_NESTED_NF4 = Format.of(FourBit())
# A shard is as large as this many of the largest unquantized layer, so memory does not grow with a model's depth.
_LAYERS_IN_A_SHARD = 4


def _check_finite(key: str, weight: Tensor) -> None:
    if weight.numel() and not all(map(math.isfinite, weight.detach().aminmax())):
        raise ValueError(f"{key} holds a NaN or an infinity, so this model is damaged; get or save it again")


class Job:
    """Creating one makes every check that can be made before the long work. It writes into `folder`."""

    def __init__(
        self, checkpoint: Checkpoint, folder: Path, bits: int, skip: Sequence[str], device: torch.device
    ) -> None:
        self._checkpoint, self._folder, self._bits, self._device = checkpoint, folder, bits, device
        self._original = Original(checkpoint, folder / SCRATCH)
        self._model = self._original.model
        # The quantized model's outline, which is empty wherever the original is.
        self._outline = quantize(self._original.twin(), bits=bits, skip=skip, progress=False)
        self._names = {
            self._model.get_submodule(name): name
            for name, module in self._outline.named_modules()
            if isinstance(module, QUANTIZED)
        }
        if not self._names:
            raise ValueError(f"{checkpoint.name} has no linear layers to quantize, beyond those that are skipped")
        self._form, self._is_plain = layer_format(bits, {}), bool(plain_entry(self._outline, plan_of(self._outline)))
        self.original_size = stored_size(self._model)
        self._shards = Shards(folder, _LAYERS_IN_A_SHARD * max(map(stored_size, self._names)))
        self._check_space()

    @property
    def size(self) -> int:
        return self._shards.size

    def _check_space(self) -> None:
        weights = [each for layer in self._names for each in layer.parameters()]
        # Scales take less than a quarter of a bit for each weight.
        needed = self.original_size + sum(each.numel() * (self._bits + 0.25) / 8 - each.nbytes for each in weights)
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise OSError(
                f"The result needs {needed / 1e6:,.1f} MB, but the disk of {self._folder.parent} has "
                f"{free / 1e6:,.1f} MB free; make room, or pick another disk"
            )

    def write(self, method: str, calibration: Iterable[Any]) -> None:
        self._write_the_rest()
        found: Iterable[tuple[nn.Module, Rounded]] = ((layer, {}) for layer in self._names)
        if method == "calibrated":
            layers, batches = list(self._names), read_batches("calibration", calibration)
            found = calibrate(self._model, layers, lambda *_: _NESTED_NF4, batches, self._device, self._original.read)
        for layer, rounded in tqdm(found, "Quantizing", len(self._names), unit="layer", smoothing=0):
            with substituted(layer, self._fetch):
                for key, parameter in layer.named_parameters(self._names[layer]):
                    _check_finite(key, parameter)
                self._write_layer(layer, _NESTED_NF4.search_all(layer) if method == "search" else rounded)
        self._shards.finish()
        for pattern in *COMPANIONS, *["*.py"] * self._checkpoint.trusted:
            for file in self._checkpoint.folder.glob(pattern):
                if file.is_file() and file.name != "config.json" and not file.name.endswith(".index.json"):
                    shutil.copyfile(file, self._folder / file.name)
        for file in self._checkpoint.folder.glob(f"{TEMPLATES}/*.jinja"):
            (self._folder / TEMPLATES).mkdir(exist_ok=True)
            shutil.copyfile(file, self._folder / TEMPLATES / file.name)

    def write_config(self) -> None:
        """With this the folder is a model."""
        self._outline.config.save_pretrained(self._folder)

    def _write_the_rest(self) -> None:
        """All that stays as it is. A tied weight is written once, under the name that the others are tied to."""
        inside, tied = tuple(f"{name}." for name in self._names.values()), self._model.all_tied_weights_keys
        tensors, written = self._model.state_dict(keep_vars=True), set()
        for key in sorted(tensors, key=lambda key: key in tied):
            if not key.startswith(inside) and not (key in tied and id(tensors[key]) in written):
                data = self._original.read(tensors[key])
                if isinstance(tensors[key], nn.Parameter):  # a buffer may be a mask of infinities
                    _check_finite(key, data)
                self._shards.add({key: data})
                written.add(id(tensors[key]))

    def _write_layer(self, layer: nn.Module, rounded: Rounded) -> None:
        holder = convert(nn.Sequential(layer), ["0"], self._form, None, lambda *_: rounded)
        tensors = stored.saved_tensors(holder, holder.state_dict(), self._is_plain)
        self._shards.add({self._names[layer] + key.removeprefix("0"): each for key, each in tensors.items()})

    def _read_layer(self, layer: nn.Module) -> nn.Module:
        """What was written for one of the original's layers."""
        name, shell = self._names[layer], copy.copy(layer)
        groups = stored.by_weight(self._shards.read(name))
        weights = [
            stored.read_weight(key, self._form, groups.pop(f"{name}.{key}"), dense.shape)
            for key, dense in dense_weights(layer).items()
        ]
        others = {key.removeprefix(f"{name}."): nn.Parameter(group[""], False) for key, group in groups.items()}
        shell._parameters = {key: others.get(key, each) for key, each in layer._parameters.items()}
        new = experts_for(shell, weights, None) if len(weights) > 1 else linear_for(shell, self._form, weights[0])
        return new.to(self._device).eval()

    def _fetch(self, tensor: Tensor) -> Tensor:
        return self._original.read(tensor).to(self._device)

    def evaluate(self, batches: Iterable[Any]) -> Evaluation:
        """Of what was written: each quantized layer is read back whenever it is called."""
        originals = {self._outline.get_submodule(name): layer for layer, name in self._names.items()}

        def run(layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return self._read_layer(originals[layer])(*args, **kwargs)

        with intercepted(originals, run), self._original.runnable(self._device, self._outline):
            found = evaluate(self._outline, self._model, batches)
        return dataclasses.replace(found, size=self.size, reference_size=self.original_size)
