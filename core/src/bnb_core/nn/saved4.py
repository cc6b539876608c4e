"""Helps a 4-bit weight into a checkpoint and out of one."""

import torch
from torch import Tensor, nn

from ..functional.quant_state import QuantState

_PADDED_SETTINGS_BYTES = 256


def padded_settings(settings: Tensor, storage: torch.dtype) -> Tensor:
    """JSON whose length does not depend on the weight's values.

    torch.distributed.checkpoint reads only into tensors of the saved size. It also casts what it reads, which
    between the two 16-bit storages would ruin the weight unnoticed, so their sizes differ.
    """
    size = _PADDED_SETTINGS_BYTES + (storage is torch.float16)
    return nn.functional.pad(settings, (0, max(0, size - len(settings))), value=ord(" "))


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
    # Books are shared between states, so they are never written.
    books = (state.code, new_state.code), (old.book, new.book)
    if not all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in books):
        return False
    with torch.no_grad():
        for target, source in zip(
            (weight, old.absmax, old.codes, old.offset), (new_weight, new.absmax, new.codes, new.offset), strict=True
        ):
            if target is not None and source is not None:
                target.copy_(source if source.shape == target.shape else source.reshape(target.shape))
    return True
