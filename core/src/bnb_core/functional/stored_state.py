"""Reads and writes the saved form of a `QuantState`. What it reads comes from downloaded checkpoints."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..ops.checks import FLOATS, check_choice
from ..ops.library import needs_dispatcher

# The key of the settings when they are packed into a tensor, less the quant type.
PACKED_KEY = "quant_state.bitsandbytes__"
# Real settings take under 200 bytes.
_MOST_JSON_BYTES = 1 << 16
_NONE = type(None)
_ENTRY_TYPES: dict[str, tuple[type, ...]] = {
    "quant_type": (str, _NONE),
    "absmax": (Tensor,),
    "blocksize": (int,),
    "quant_map": (Tensor,),
    "dtype": (str,),
    "shape": (list, tuple, _NONE),
}
_NESTED_ENTRY_TYPES: dict[str, tuple[type, ...]] = {
    "nested_absmax": (Tensor,),
    "nested_blocksize": (int,),
    "nested_quant_map": (Tensor,),
    "nested_dtype": (str,),
    "nested_offset": (float, int),
}


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


def pack_dict_to_tensor(source_dict: Mapping[str, Any]) -> Tensor:
    """A dictionary as a uint8 vector of UTF-8 JSON, for formats that store only tensors."""
    return torch.tensor(list(json.dumps(source_dict).encode()), dtype=torch.uint8, device="cpu")


def unpack_tensor_to_dict(tensor_data: Tensor) -> dict[str, Any]:
    """The inverse of `pack_dict_to_tensor`."""
    if tensor_data.dtype is not torch.uint8 or tensor_data.numel() > _MOST_JSON_BYTES:
        raise ValueError(
            f"Packed settings must be at most {_MOST_JSON_BYTES} bytes of uint8, but these are "
            f"{tensor_data.numel()} of {tensor_data.dtype}; the checkpoint is damaged or was cast"
        )
    try:
        settings = json.loads(bytes(tensor_data.flatten().tolist()).decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Packed settings are not valid JSON ({error}); the checkpoint is damaged") from error
    if not isinstance(settings, dict):
        raise ValueError("Packed settings are not a JSON object; the checkpoint is damaged")
    return settings


def _flatten(saved: Mapping[str, Any]) -> dict[str, Any]:
    entries = {key.rpartition(".")[2]: value for key, value in saved.items()}
    packed = [key for key in saved if PACKED_KEY in key]
    if "quant_type" in entries and not packed:
        return entries
    if len(packed) != 1 or packed[0].rpartition(PACKED_KEY)[2] not in FOUR_BIT_TYPES:
        raise ValueError(
            f"A saved quantization state needs 'quant_type', or one key that ends in {PACKED_KEY}nf4 or "
            f"{PACKED_KEY}fp4, but its keys are {list(saved)}"
        )
    if not isinstance(saved[packed[0]], Tensor):
        raise ValueError(f"{packed[0]} must be a tensor, but it is a {type(saved[packed[0]]).__name__}")
    return entries | unpack_tensor_to_dict(saved[packed[0]])


def _check_values(saved: Tensor, quant_type: str) -> None:
    """Decoding takes the type's own values, so other ones would be ignored. A cast to 16 bits changes no meaning."""
    if needs_dispatcher(saved):  # it may have no values to read
        return
    found, expected = saved.flatten().tolist(), FOUR_BIT_TYPES[quant_type].values
    if len(found) != 16 or not all(math.isclose(*pair, rel_tol=0.01) for pair in zip(found, expected, strict=True)):
        raise ValueError(
            f"The saved 'quant_map' does not hold the 16 values of {quant_type}, which are the only ones that can be "
            "decoded. The checkpoint is damaged, or was made with another codebook; quantize the original model again"
        )


def read_entries(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Every entry of a saved state under its bare name, with dtypes and the shape as torch's objects."""
    entries = _flatten(saved)
    nested = any(key in entries for key in _NESTED_ENTRY_TYPES)
    for key, types in (_ENTRY_TYPES | _NESTED_ENTRY_TYPES if nested else _ENTRY_TYPES).items():
        if key not in entries:
            raise ValueError(f"The saved quantization state lacks {key!r}; load all of the weight's keys together")
        if not isinstance(entries[key], types):
            raise ValueError(
                f"The saved {key!r} must be of type {types[0].__name__}, but it is {type(entries[key]).__name__}; "
                "the checkpoint is damaged"
            )
    if entries["quant_type"] is not None:
        check_choice("quant_type", entries["quant_type"], FOUR_BIT_TYPES)
        _check_values(entries["quant_map"], entries["quant_type"])
    for key in ("dtype", "nested_dtype") if nested else ("dtype",):
        check_choice(key, entries[key], _DTYPES)
        entries[key] = _DTYPES[entries[key]]
    if nested and abs(entries["nested_offset"]) > torch.finfo(torch.float32).max:
        raise ValueError("The saved 'nested_offset' is beyond the range of float32; the checkpoint is damaged")
    if (shape := entries["shape"]) is not None:
        if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError(f"The saved shape must be whole sizes, none negative, but it is {shape}")
        entries["shape"] = torch.Size(shape)
    return entries
