"""Takes a merged model back to the formats that its base model had.

An adapter moves a weight by a small part of the distance between two codes. So each block keeps its scale, under which
the base model's weights have no error at all, and calibration changes the codes that best give its effect.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._torch.trees import map_tensors
from ..models.batches import evaluating, read_batches
from ..models.calibration.blocks import calibrate
from ..models.conversion import convert
from ..models.dequantization import float_dtype
from ..models.layer_formats import FourBit
from ..models.methods import Format
from ..models.records import update_records
from .description import plan_of, quantized_layers


def _unwrapped(key: str) -> tuple[str, str]:
    """The module and the name that a weight will have once peft's wrappers are gone."""
    module, _, name = key.replace(".base_layer", "").rpartition(".")
    return module, name


class Requantizing:
    """Create it before the merge, of the model with its adapters. That makes every check."""

    def __init__(self, model: nn.Module, bits: int | None, calibration: Iterable[Any] | None) -> None:
        if bits != 4:
            raise ValueError(f"bits is {bits}, but merge gives only floating point, or bits=4 with calibration=")
        if calibration is None:
            raise ValueError(
                "bits=4 needs calibration=, some batches of the fine-tune's data. Plain rounding erases an adapter"
            )
        self._batches, self._dtype = read_batches("calibration", calibration), float_dtype(model)
        # peft keeps the original of a module that it trains whole, and drops it in the merge.
        self._forms = {_unwrapped(key): form for key, form in plan_of(model).items() if ".original_module" not in key}
        self._states = {
            _unwrapped(key): cast(Any, layer.weight).quant_state
            for key, _, layer in quantized_layers(model)
            if isinstance(self._forms.get(_unwrapped(key)), FourBit)
        }
        if not self._states:
            raise ValueError(
                "The base model has no 4-bit layers. Merge without bits=, and call bnb_core.quantize on the result"
            )
        with evaluating(model):
            for batch in self._batches:  # inputs that the model refuses must not cost the user the adapter
                batch.run(model)

    def apply(self, model: Any, dtype: torch.dtype, progress: bool) -> Any:
        """The merged `model` is in `dtype`, so inputs that were in the adapted one's, such as audio, follow it."""

        def follow(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.dtype is self._dtype else tensor

        batches = map_tensors(follow, self._batches)
        forms = {(model.get_submodule(path), name): each for (path, name), each in self._forms.items()}
        stored = {key: Format.of(form) for key, form in forms.items() if isinstance(form, FourBit)}
        layers = list(dict.fromkeys(module for module, _ in stored))

        states = {(model.get_submodule(path), name): state for (path, name), state in self._states.items()}
        found = calibrate(model, layers, lambda *key: stored[key], batches, states=states)
        rounded = dict(tqdm(found, "Calibrating", len(layers), unit="layer", smoothing=0, disable=not progress))
        for path, form in {path: form for (path, _), form in self._forms.items()}.items():
            convert(model, [path], form, None, lambda module, device: rounded.pop(module, {}))
        update_records(model)
        return model
