"""One parameter's state as it is saved, and what must hold when it is loaded."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from ..formats.codebooks import BOOK_SIZE
from ..formats.optimizer_step import BOOK_KEYS, STATE_BLOCKSIZE, Rule
from ..formats.sizes import ceil_div

# Tensors are saved under this key, out of reach of tools that cast or reshard whatever has a parameter's shape.
_NESTED = "__bnb_optimizer_quant_state__"
TENSOR_KEYS = ("state1", "state2", "absmax1", "absmax2", *BOOK_KEYS, "unorm_vec")
# What bitsandbytes used before 0.44.
_OLD_BLOCKSIZE = 2048


def nest(state: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {key: value for key, value in state.items() if key in TENSOR_KEYS}
    rest = {key: value for key, value in state.items() if key not in tensors}
    return {**rest, _NESTED: tensors} if tensors else rest


def flatten(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the nested layout or the older flat one."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get(_NESTED, {}), Mapping):
        raise ValueError("it is not a dictionary of tensors; the file is damaged")
    return {**{key: value for key, value in saved.items() if key != _NESTED}, **saved.get(_NESTED, {})}


def describe(tensor: object) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)


def conform(state: Mapping[str, Any], rule: Rule, shape: Sequence[int]) -> dict[str, Any]:
    """A flat saved state in today's format. Raises if it cannot be that of a parameter of `shape` under `rule`."""
    state = dict(state)
    if "max1" in state:
        raise ValueError(
            "it was saved with block_wise=False, whose one scale for a whole tensor is not supported; "
            "resume from the model's weights with a fresh optimizer"
        )
    eight_bit = "absmax1" in state
    layout = rule.state_layout(shape, eight_bit)
    layout.update({key: ((BOOK_SIZE,), torch.float32) for key in rule.book_keys if eight_bit})
    if "unorm_vec" in state:
        layout["unorm_vec"] = (1,), torch.float32
    if "step" not in state or layout.keys() != state.keys() & TENSOR_KEYS:
        raise ValueError(
            f"it holds {', '.join(state)}, but this optimizer keeps step, {', '.join(layout)}; "
            "load it into the kind of optimizer that saved it"
        )

    for key, (wanted, dtype) in layout.items():
        found = state[key]
        if key.startswith("absmax") and isinstance(found, Tensor) and found.shape != wanted:
            # A block's scale serves each of the smaller blocks in it, so converting loses nothing.
            ratio = _OLD_BLOCKSIZE // STATE_BLOCKSIZE
            if found.shape != (*wanted[:-1], ceil_div(wanted[-1], ratio)):
                raise ValueError(
                    f"its {key} is {describe(found)}, which fits neither block size {STATE_BLOCKSIZE} nor the older "
                    f"{_OLD_BLOCKSIZE}; the file is damaged, or has a block size that cannot be read"
                )
            found = state[key] = found.repeat_interleave(ratio, dim=-1)[..., : wanted[-1]]
        if not isinstance(found, Tensor) or found.shape != wanted or found.dtype is not dtype:
            raise ValueError(
                f"its {key} is {describe(found)}, but must be {dtype} of shape {wanted}; "
                "load it into an optimizer for the model that it was saved with"
            )
        if key in BOOK_KEYS and not (found.diff() >= 0).all():
            raise ValueError(f"its {key} does not ascend, as a code book must; the file is damaged")
    state["step"] = _whole_step(state["step"])
    return state


def _whole_step(saved: object) -> int:
    step = saved.item() if isinstance(saved, Tensor) and saved.numel() == 1 else saved
    if not (isinstance(step, Real) and 0 <= (count := cast(float, step)) < 2**31 - 1 and count == int(count)):
        raise ValueError(f"its step is {describe(step)}; the file is damaged")
    return int(count)
