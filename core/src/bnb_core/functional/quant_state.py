"""The statistics that decode a quantized tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.types import Device

from ..formats.scales import Scales
from ..formats.weight4 import Weight4
from ..ops.checks import BLOCK_SIZES, check_choice, checked_scales, element_count
from .stored_state import PACKED_KEY, dtype_name, pack_dict_to_tensor, read_entries


class QuantState:
    """Scales, code book and layout of a quantized tensor.

    When `nested`, `absmax` holds 8-bit codes, `state2` decodes them, and `offset` is added to the result.
    """

    valid_quant_types = ("fp4", "nf4")
    valid_qs_type_keys: ClassVar = [f"bitsandbytes__{quant_type}" for quant_type in valid_quant_types]
    valid_qs_keys: ClassVar = [
        "absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state", "quant_type", "blocksize",
        "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset",
    ]  # fmt: skip

    def __init__(
        self,
        absmax: Tensor,
        shape: torch.Size | None = None,
        code: Tensor | None = None,
        blocksize: int | None = None,
        quant_type: str | None = None,
        dtype: torch.dtype | None = None,
        offset: Tensor | None = None,
        state2: QuantState | None = None,
    ) -> None:
        self.absmax = absmax
        self.shape = shape
        self.code = code
        self.dtype = dtype
        self.blocksize = blocksize
        self.quant_type = quant_type
        self.offset = offset
        self.state2 = state2
        self.nested = state2 is not None

    def scales(self) -> Scales:
        """The scales as operators take them."""
        if self.blocksize is None:
            raise ValueError("The quantization state has no blocksize; set the one that it was quantized with")
        if not self.nested:
            return Scales(self.blocksize, self.absmax)
        second, offset = self.state2, self.offset
        if second is None or second.code is None or second.blocksize is None or offset is None:
            raise ValueError(
                "The quantization state is nested, but lacks its second level; it needs `offset`, "
                "and a `state2` with absmax, code and blocksize"
            )
        if not isinstance(offset, Tensor):
            offset = second.absmax.new_full((), float(offset))
        return Scales(self.blocksize, second.absmax, self.absmax, second.code, offset, second.blocksize)

    def four_bit_layout(self) -> tuple[torch.Size, str]:
        """The shape and the type of a 4-bit tensor."""
        if self.shape is None or self.quant_type is None:
            raise ValueError("The quantization state lacks a shape or a quant_type; pass one made by quantize_4bit")
        return self.shape, self.quant_type

    def weight(self, packed: Tensor) -> Weight4:
        """`packed` and this 4-bit state as one value, which shares their tensors."""
        shape, quant_type = self.shape, self.quant_type
        if shape is None or quant_type is None:
            shape, quant_type = self.four_bit_layout()
        return Weight4(packed, self.scales(), shape, quant_type)

    def replace_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace each tensor, at both levels, by `function` of it. If that raises, nothing changes."""
        levels = [self] if self.state2 is None else [self, self.state2]
        results = [
            {name: function(value) for name, value in vars(level).items() if isinstance(value, Tensor)}
            for level in levels
        ]
        for level, tensors in zip(levels, results, strict=True):
            vars(level).update(tensors)

    def to(self, device: Device) -> None:
        """Move the tensors, in place."""
        self.replace_tensors(lambda tensor: tensor.to(device))

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "quant_type": self.quant_type,
            "blocksize": self.blocksize,
            "dtype": dtype_name(self.dtype),
            "shape": None if self.shape is None else tuple(self.shape),
        }
        offset = self.scales().offset if self.nested else None
        if offset is not None and self.state2 is not None:
            settings["nested_blocksize"] = self.state2.blocksize
            settings["nested_dtype"] = dtype_name(self.state2.dtype)
            settings["nested_offset"] = 0.0 if offset.is_meta else offset.item()
        return settings

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """The state as it is saved. `packed` gathers all but the tensors of a 4-bit state into one tensor of JSON."""
        # States share their books, and safetensors refuses tensors that share memory.
        tensors = {"absmax": self.absmax, "quant_map": _clone(self.code)}
        if self.nested and self.state2 is not None:
            tensors |= {"nested_absmax": self.state2.absmax, "nested_quant_map": _clone(self.state2.code)}
        if packed and self.quant_type is not None:
            return {**tensors, PACKED_KEY + self.quant_type: pack_dict_to_tensor(self._settings())}
        entries = tensors | self._settings()
        return {key: entries[key] for key in _SAVED_ORDER if key in entries}

    @classmethod
    def from_dict(cls, qs_dict: Mapping[str, Any], device: Device) -> QuantState:
        """Rebuild a state on `device` from either form of `as_dict`. Keys may have a dotted prefix."""
        entries = read_entries(qs_dict)
        state = cls(
            entries["absmax"],
            entries["shape"],
            entries["quant_map"],
            entries["blocksize"],
            entries["quant_type"],
            entries["dtype"],
        )
        if "nested_absmax" in entries:
            state.nested = True
            state.offset = torch.full((), entries["nested_offset"], dtype=torch.float32, device=device)
            state.state2 = cls(
                entries["nested_absmax"],
                code=entries["nested_quant_map"],
                blocksize=entries["nested_blocksize"],
                dtype=entries["nested_dtype"],
            )
        state.to(device)
        check_choice("blocksize", state.blocksize, BLOCK_SIZES)
        if state.shape is not None:
            checked_scales(state.scales(), element_count("shape", state.shape), state.absmax.device)
        return state

    # FSDP reaches every key of a state_dict by getattr, `weight.quant_state.bitsandbytes__nf4` included.
    @property
    def bitsandbytes__nf4(self) -> Tensor:
        return self._packed_settings("nf4")

    @property
    def bitsandbytes__fp4(self) -> Tensor:
        return self._packed_settings("fp4")

    def _packed_settings(self, quant_type: str) -> Tensor:
        if self.quant_type != quant_type:
            raise AttributeError(f"The state's type is {self.quant_type!r}, not {quant_type!r}")
        return pack_dict_to_tensor(self._settings())

    def __getitem__(self, idx: int) -> Any:
        nesting = [self.offset, self.state2] if self.nested else None
        return [self.absmax, self.shape, self.dtype, self.blocksize, nesting, self.quant_type][idx]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantState):
            return False
        offsets = [None if state.offset is None else float(state.offset) for state in (self, other)]
        return (
            (self.shape, self.dtype, self.blocksize, self.quant_type, self.state2, offsets[0])
            == (other.shape, other.dtype, other.blocksize, other.quant_type, other.state2, offsets[1])
            and _close(self.absmax, other.absmax)
            and _close(self.code, other.code)
        )


_SAVED_ORDER = (
    "quant_type", "absmax", "blocksize", "quant_map", "dtype", "shape",
    "nested_absmax", "nested_blocksize", "nested_quant_map", "nested_dtype", "nested_offset",
)  # fmt: skip


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def _close(left: Tensor | None, right: Tensor | None) -> bool:
    if left is None or right is None:
        return left is right
    same_kind = left.shape == right.shape and left.dtype == right.dtype
    return same_kind and torch.allclose(left, right.to(left.device), atol=1e-6, equal_nan=True)
