"""Saves and loads a 4-bit weight."""

from typing import Any

import torch
from torch import Tensor, nn

from .._torch.sharding import in_process_group, is_sharded
from ..functional.four_bit import quantize_4bit
from ..functional.quant_state import QuantState
from ..functional.stored_state import PACKED_KEY
from ..ops.checks import checked_packed, element_count
from .inference import ordinary

_PADDED_SETTINGS_BYTES = 256


def saved_state(name: str, weight: Tensor, state: QuantState) -> dict[str, Tensor]:
    """The entries that are saved beside the packed `weight`."""
    saved = state.as_dict(packed=True)
    if in_process_group():
        key = f"{PACKED_KEY}{state.quant_type}"
        saved[key] = padded_settings(saved[key], weight.dtype)
    return {f"{name}.{key}": tensor for key, tensor in saved.items()}


def padded_settings(settings: Tensor, storage: torch.dtype) -> Tensor:
    """JSON whose length does not depend on the weight's values.

    torch.distributed.checkpoint reads only into tensors of the saved size. It also casts what it reads, which
    between the two 16-bit storages would ruin the weight unnoticed, so their sizes differ.
    """
    size = _PADDED_SETTINGS_BYTES + (storage is torch.float16)
    return nn.functional.pad(settings, (0, max(0, size - len(settings))), value=ord(" "))


def pop_state(name: str, saved: dict[str, Any]) -> dict[str, Any]:
    return {key: saved.pop(key) for key in list(saved) if key.startswith(f"{name}.")}


def load_packed(
    weight: Tensor, current: QuantState | None, shape: tuple[int, ...],
    data: Tensor, statistics: dict[str, Any], assign: bool, dtype: torch.dtype | None = None,
) -> tuple[Tensor, QuantState]:  # fmt: skip
    """Load packed `data` with its statistics, or floating-point data, which is quantized as `weight` was.

    Returns the packed data and the state to hold from now on: `weight` and `current`, if they could be overwritten.
    Unless the saved tensors are taken as they are, the state decodes to `dtype` if that is given.
    """
    assign = assign or weight.is_meta
    device = (data if assign else weight).device
    # Every process loads its own part of the packed data, and all of the statistics.
    sharded = is_sharded(weight)
    if sharded and not (is_sharded(data) and (data.shape, data.dtype) == (weight.shape, weight.dtype)):
        raise ValueError(
            f"the weight is a sharded {weight.dtype} tensor of shape {tuple(weight.shape)}, and takes only its "
            f"like, but this is a {type(data).__name__} of {data.dtype} and shape {tuple(data.shape)}; load "
            "before sharding, or through torch.distributed.checkpoint.state_dict with the same quant_storage"
        )
    data = data.detach()
    if statistics:
        state = QuantState.from_dict(statistics, device)
        if state.shape != shape:
            raise ValueError(f"its shape is {tuple(state.shape or ())}, but the module's is {tuple(shape)}")
        if not sharded:
            checked_packed(data, element_count("shape", shape), data.device)
            data = data.to(device)
    elif current is not None and data.is_floating_point() and data.shape == shape:
        options = current.blocksize, current.nested, current.four_bit_layout()[1], weight.dtype
        data, state = quantize_4bit(data.to(device), None, None, *options)
    else:
        raise ValueError(
            f"its shape is {tuple(data.shape)} and its dtype {data.dtype}, but the module's weight is floating-point "
            f"and {tuple(shape)} before it is packed. If this one is packed, load its quantization state with it"
        )
    if assign:
        return data, state
    state.dtype = dtype or state.dtype
    if current is not None and copy_in_place(weight, current, data, state):
        return weight, current
    state.replace_tensors(torch.clone)
    return weight.copy_(data) if sharded else data.clone(), state


def copy_in_place(weight: Tensor, state: QuantState, new_weight: Tensor, new_state: QuantState) -> bool:
    """Overwrite a weight with one of the same format, which keeps captured graphs valid. Returns whether it did."""
    old, new = state.scales(), new_state.scales()
    formats = [
        (data.dtype, data.shape, data.device, scales.absmax.device, kind.quant_type, kind.dtype, scales.blocksize)
        for data, kind, scales in ((weight, state, old), (new_weight, new_state, new))
    ]
    if formats[0] != formats[1] or (state.nested, old.group) != (new_state.nested, new.group):
        return False
    if new.offset is not None and old.offset is not state.offset:  # a number, which cannot be written
        return False
    if isinstance(state.offset, Tensor) and state.offset.dtype is not torch.float32:  # writing would round it
        return False
    # Books are shared between states, so they are never written.
    books = (state.code, new_state.code), (old.book, new.book)
    if not all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in books):
        return False
    for target, source in zip(
        (weight, old.absmax, old.codes, old.offset), (new_weight, new.absmax, new.codes, new.offset), strict=True
    ):
        if target is not None and source is not None:
            ordinary(target.detach()).copy_(source.detach() if source.shape == target.shape else source.view_as(target))
    return True
