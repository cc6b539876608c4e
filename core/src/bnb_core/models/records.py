"""Finds the models that keep their own record of being quantized, and has `bnb_core.hf` bring it up to date."""

import importlib
from collections.abc import Iterator

from torch import nn

_BASES = {"PreTrainedModel": "transformers", "ModelMixin": "diffusers"}


def library_of(model: object) -> str | None:
    """transformers or diffusers, if this is one of their models. Neither gets imported."""
    for base in model.__mro__ if isinstance(model, type) else type(model).__mro__:
        if _BASES.get(base.__name__) == (library := base.__module__.partition(".")[0]):
            return library
    return None


def library_models(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of transformers or diffusers in `model`."""
    if library_of(model):
        yield model
    else:
        for child in model.children():
            yield from library_models(child)


def update_records(model: nn.Module) -> None:
    for each in library_models(model):
        # The one import that goes up. Only a model of these libraries leads to it.
        importlib.import_module("..hf.records", __package__).update_record(each)
