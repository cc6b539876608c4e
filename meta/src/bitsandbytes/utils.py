"""Small helpers that other libraries import."""

from collections.abc import Callable, Container

import torch
from torch import Tensor, nn

from bnb_core.functional.stored_state import pack_dict_to_tensor as pack_dict_to_tensor
from bnb_core.functional.stored_state import unpack_tensor_to_dict as unpack_tensor_to_dict

# The values of a checkpoint's `weight_format`. Only "row" can be loaded.
LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = {"row": 0, "col32": 1, "col_turing": 2, "col_ampere": 3}
INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = {code: name for name, code in LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING.items()}


def replace_linear(
    model: nn.Module,
    linear_replacement: Callable[[int, int, bool], nn.Module],
    skip_modules: Container[str] = ("lm_head",),
    copy_weights: bool = False,
    post_processing_function: str | None = None,
) -> nn.Module:
    """Replace each `nn.Linear` by `linear_replacement(in_features, out_features, has_bias)`, in place.

    `skip_modules` holds the last parts of dotted names. With `copy_weights` a new layer takes the old one's very
    parameters. `post_processing_function` names a method of the old layer, which is called with that layer.
    `bnb_core.quantize` is the better way to quantize a model.
    """
    for name, old in list(model.named_children()):
        replace_linear(old, linear_replacement, skip_modules, copy_weights, post_processing_function)
        if isinstance(old, nn.Linear) and name not in skip_modules:
            new = linear_replacement(old.in_features, old.out_features, old.bias is not None)
            if copy_weights:
                new.weight, new.bias = old.weight, old.bias
            setattr(model, name, new)
            if post_processing_function and (finish := getattr(old, post_processing_function, None)):
                finish(old)
    return model


def sync_gpu(t: Tensor) -> None:
    """Wait for the work that is queued on a tensor's device."""
    if t.device.type in ("cuda", "mps", "xpu"):
        getattr(torch, t.device.type).synchronize(*(() if t.is_mps else (t.device,)))
