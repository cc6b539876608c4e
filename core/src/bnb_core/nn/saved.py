"""Loads the checkpoint of a module that has quantized weights, whatever their format."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._torch.hooks import load_hooks_first
from .inference import make_ordinary, ordinary, outside_inference


class UnsupportedFormatError(ValueError):
    """Ends a load at once. Other errors are gathered into one `RuntimeError`, as torch's are."""


class Holder(Protocol):
    """What keeps one quantized weight. Keys are those of the module's own `state_dict`, without a prefix."""

    def _saved_beside(self, name: str) -> dict[str, Tensor]:
        """The entries that are saved with the weight."""

    def _load_weight(self, name: str, saved: dict[str, Any], assign: bool) -> list[str]:
        """Pop and load the weight and its entries, or raise and change nothing. Returns the keys that are missing.

        Whatever stays in `saved` is left to torch.
        """


def load_module(
    module: nn.Module, holders: Mapping[str, Holder], load_rest: Callable[..., None],
    state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], strict: bool,
    missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
) -> None:  # fmt: skip
    """`_load_from_state_dict`: first the hooks, then the quantized weights, then torch's `load_rest`."""
    offered = set(state_dict)
    arguments = state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
    with load_hooks_first(module, *arguments), outside_inference():
        make_ordinary(module)
        saved = {key.removeprefix(prefix): ordinary(each) for key, each in state_dict.items() if key.startswith(prefix)}
        assign, earlier_errors = local_metadata.get("assign_to_params_buffers", False), len(error_msgs)
        absent: list[str] = []
        for name, holder in holders.items():
            try:
                if name in saved and not isinstance(saved[name], Tensor):
                    raise ValueError(f"it must be a tensor, but it is a {type(saved[name]).__name__}")
                if name in saved or prefix + name not in offered:
                    absent += holder._load_weight(name, saved, assign)
                else:
                    absent.append(name)
                    _drop_known(saved, holder._saved_beside(name))
            except UnsupportedFormatError as error:
                raise ValueError(f"While loading {prefix}{name}: {error}") from None
            except (ValueError, RuntimeError) as error:
                error_msgs.append(f"While loading {prefix}{name}: {error}")
        if len(error_msgs) > earlier_errors:
            return
        # A meta module has nowhere to copy to, so it takes the saved tensors themselves.
        assign = assign or any(p.is_meta for name, p in module.named_parameters(recurse=False) if name in saved)
        metadata = {**local_metadata, "assign_to_params_buffers": assign}
        rest, not_found = {prefix + name: value for name, value in saved.items()}, list[str]()
        load_rest(rest, prefix, metadata, strict, not_found, unexpected_keys, error_msgs)
    missing_keys += [prefix + name for name in absent if strict]
    missing_keys += [key for key in not_found if key.removeprefix(prefix) not in holders]


def _drop_known(saved: dict[str, Any], present: Mapping[str, Tensor]) -> None:
    """A hook has taken the weight. Scales that it left behind are unexpected, unless the module has the same."""
    for key, tensor in present.items():
        if isinstance(value := saved.get(key), Tensor) and torch.equal(value.cpu(), tensor.cpu()):
            del saved[key]
