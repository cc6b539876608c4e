"""A parameter that packs itself to 4 bits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.types import Device

from .._torch.private import new_parameter
from .._torch.private import plain_tensors as plain_tensors
from ..functional.four_bit import DEFAULT_BLOCKSIZE, quantize_4bit
from ..functional.quant_state import QuantState
from ..ops.checks import checked_packed, element_count
from .inference import ordinary, outside_inference
from .moves import device_of_kind, named_device
from .quantized_module import QuantizedModule

_SPLITS = (torch.chunk, torch.split)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double)
_INTERCEPTED = frozenset({*_SPLITS, *_CASTS, nn.functional.embedding})


def _from_state(*path: str) -> property:
    """FSDP reaches every key of a state_dict by getattr. A `__getattr__` would break torch.compile."""

    def read(weight: Params4bit) -> Any:
        value = weight.quant_state
        for name in path:
            value = getattr(value, name)  # None has no such attribute, which is the right error
        return value

    return property(read)


class Params4bit(nn.Parameter):
    """Holds floating-point data until it is first moved to a device, the CPU included, and packed data after."""

    # Other libraries rebuild a weight as `Params4bit(data, **weight.__dict__)`, so these are all that it holds.
    blocksize: int
    compress_statistics: bool
    quant_type: str
    quant_state: QuantState | None
    quant_storage: torch.dtype
    bnb_quantized: bool
    module: nn.Module | None

    absmax = _from_state("absmax")
    code = _from_state("code")
    quant_map = _from_state("code")
    offset = _from_state("offset")
    state2 = _from_state("state2")
    nested_absmax = _from_state("state2", "absmax")
    nested_blocksize = _from_state("state2", "blocksize")
    nested_dtype = _from_state("state2", "dtype")
    nested_quant_map = _from_state("state2", "code")
    nested_offset = _from_state("offset")

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: nn.Module | None = None,
        bnb_quantized: bool = False,
        **kwargs: Any,
    ) -> Params4bit:
        with outside_inference():
            data = torch.empty(0) if data is None else ordinary(data.detach())
            self = new_parameter(cls, data, requires_grad)
        self.blocksize = DEFAULT_BLOCKSIZE if blocksize is None else blocksize
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_state = quant_state
        self.quant_storage = quant_storage
        self.bnb_quantized = bnb_quantized or (quant_state is not None and not data.is_floating_point())
        self.module = module
        return self

    @classmethod
    def from_packed(
        cls, data: Tensor, state: QuantState, requires_grad: bool = False, module: nn.Module | None = None
    ) -> Params4bit:
        """Wrap the results of `quantize_4bit`."""
        _, quant_type = state.four_bit_layout()
        return cls(data, requires_grad, state, state.blocksize, state.nested, quant_type, data.dtype, module, True)

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: Mapping[str, Any],
        requires_grad: bool = False,
        device: Device = "cuda",
        module: nn.Module | None = None,
        **kwargs: Any,
    ) -> Params4bit:
        """Build a weight on `device` from packed data and the keys that were saved beside it."""
        state = QuantState.from_dict(quantized_stats, device)
        checked_packed(data, element_count("shape", state.four_bit_layout()[0]), data.device)
        weight = cls.from_packed(data.to(device), state, requires_grad, module)
        weight._tell_module()
        return weight

    def _tell_module(self) -> None:
        if self.module is not None:
            vars(self.module).update(quant_state=self.quant_state, quant_storage=self.quant_storage)

    def with_data(self, data: Tensor) -> Params4bit:
        """A weight with the same attributes."""
        # accelerate's init_empty_weights puts `requires_grad` among them.
        return type(self)(data, **{**vars(self), "requires_grad": self.requires_grad})

    @outside_inference()
    def _quantize(self, device: torch.device | str | int, non_blocking: bool = False) -> Params4bit:
        """Quantize in place on `device`, and return the weight."""
        device = torch.device(device)
        if self.bnb_quantized and self.quant_state is not None and self.shape != self.quant_state.shape:
            return Params4bit.to(self, device)  # packed data can pass for floats
        # An asynchronous copy to the CPU could be read before it has arrived.
        packed, state = quantize_4bit(
            self.data.to(device, non_blocking=non_blocking and device.type != "cpu"),
            blocksize=self.blocksize,
            compress_statistics=self.compress_statistics,
            quant_type=self.quant_type,
            quant_storage=self.quant_storage,
        )
        self.requires_grad, self.grad = False, None
        self.data, self.quant_state, self.bnb_quantized = packed, state, True
        self._tell_module()
        return self

    def to(self, *args: Any, **kwargs: Any) -> Params4bit:
        """Quantize in place on the first move to a real device. Later, move the bits and ignore any dtype."""
        device = named_device(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", next((arg for arg in args if isinstance(arg, bool)), False))
        if not self.bnb_quantized:
            if device is None or device.type == "meta":
                return self.with_data(self.data.to(*args, **kwargs))
            self._quantize(device, non_blocking)
            return self
        copying = kwargs.get("copy", False)
        moved = self.with_data(self.data.to(device, None, non_blocking, copying))
        state = self.quant_state
        if copying:
            moved.quant_state = state = copy.deepcopy(state)
        # A state that is shared with this weight could never come back from the meta device.
        if state is not None and device is not None and device.type != "meta":
            # The state is shared because torch and FSDP move a parameter by `p.data = p.to(device)`. But a layer
            # moves its own, and `layer.weight.cpu()` must not free scales that a captured graph reads.
            if isinstance(self.module, QuantizedModule) and not self.is_cpu and moved.device != self.device:
                moved.quant_state = state = copy.copy(state)
                state.state2 = copy.copy(state.state2)
            state.to(device)
        return moved

    def cpu(self) -> Params4bit:  # type: ignore[override]
        return self.to("cpu")

    def cuda(self, device: Device = None, non_blocking: bool = False) -> Params4bit:  # type: ignore[override]
        return self.to(device_of_kind("cuda", device), non_blocking=non_blocking)

    def xpu(self, device: Device = None, non_blocking: bool = False) -> Params4bit:  # type: ignore[override]
        return self.to(device_of_kind("xpu", device), non_blocking=non_blocking)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Having this method also turns off torch's fused transformer layers, which would read the weight as floats.
        if func not in _INTERCEPTED:  # clients read a weight's dtype and device several times for each call
            return super().__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]
        if func is nn.functional.embedding and getattr(args[1], "bnb_quantized", False):
            raise ValueError(
                "This embedding's table is a packed 4-bit weight, probably by a tie to a quantized layer. "
                "Tie the other way (layer.weight = embedding.weight), or use Embedding4bit"
            )
        weight = args[0] if args and isinstance(args[0], Params4bit) else None
        if func in _CASTS and weight is not None and weight.bnb_quantized and weight.quant_storage.is_floating_point:
            return weight
        result = super().__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]
        if func in _SPLITS and weight is not None:
            return tuple(weight.with_data(piece) for piece in result)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "data": self.data, "requires_grad": self.requires_grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        self.data = attributes.pop("data")
        self.requires_grad = attributes.pop("requires_grad")
        vars(self).update(attributes)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = self.__getstate__()
        return type(self), (state["data"],), state

    def __copy__(self) -> Params4bit:
        return self.with_data(self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> Params4bit:
        copied = memo[id(self)] = self.with_data(self.data.clone())
        copied.quant_state = copy.deepcopy(self.quant_state, memo)
        # A weight copied without its layer belongs to none.
        copied.module = memo.get(id(self.module))
        return copied
