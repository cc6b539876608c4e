"""Calls a model with inputs in the forms that users have them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.trees import map_tensors


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module, device: torch.device | None = None) -> Any:
        """The model gets copies, since it may change its inputs. By default they go where its first weight is."""
        device = device or next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))
        args, kwargs = map_tensors(lambda tensor: tensor.to(device, copy=True), (self.args, self.kwargs))
        return model(*args, **kwargs)

    def without_padding(self, x: Tensor) -> Tensor:
        """`x` with a row for each token, but for those that an `attention_mask` of its shape leaves out.

        A model may have put the tokens of all sequences in rows itself, as it does for experts.
        """
        mask, rows = self.kwargs.get("attention_mask"), x.reshape(-1, x.shape[-1])
        if isinstance(mask, Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),)) and not mask.all():
            return rows[mask.flatten().to(x.device, torch.bool)]
        return rows


def read_batches(name: str, inputs: Iterable[Any]) -> list[Batch]:
    """A tensor is a call's only argument, a tuple or list its positional ones, and a mapping its named ones."""
    if isinstance(inputs, Tensor | Mapping | str) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"{name} must be an iterable of the model's inputs, but it is a {type(inputs).__name__}; "
            "put a single batch in a list"
        )
    batches = []
    for item in inputs:
        if isinstance(item, Mapping):
            batches.append(Batch((), dict(item)))
        elif isinstance(item, Tensor | tuple | list):
            batches.append(Batch((item,) if isinstance(item, Tensor) else tuple(item), {}))
        else:
            raise TypeError(
                f"Each item of {name} must be a tensor, a tuple or a dict, but item {len(batches)} is a "
                f"{type(item).__name__}; text must be tokenized first"
            )
    if not batches:
        raise ValueError(f"{name} is empty; pass at least one batch of the model's inputs")
    return batches


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Switch dropout off, and afterwards put each module back in the mode that it had."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        yield
    finally:
        # `train` may do more than set the flag: transformers' chooses kernels. It also reaches a module's parts, so
        # wholes go first.
        for module in sorted(modes, key=lambda each: len(list(each.modules())), reverse=True):
            if module.training != modes[module]:
                module.train(modes[module])
            module.training = modes[module]
