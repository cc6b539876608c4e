"""Puts one module in the place of another."""

from collections.abc import Iterable, Mapping

from torch import nn

from .._torch.hooks import hand_over_hooks


def replace(model: nn.Module, names: Iterable[str], replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Put new modules where `names` are, with the old ones' hooks. Returns the model, which may be one of them."""
    for old, new in replacements.items():
        hand_over_hooks(old, new)
        new.train(old.training)
    for name, old in [(name, model.get_submodule(name)) for name in names]:
        if not name:
            return replacements[model]
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacements[old])
    return model
