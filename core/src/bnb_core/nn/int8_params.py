"""A weight stored as int8 rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.types import Device

from .._torch.private import new_parameter
from ..functional.int8 import int8_vectorwise_quant
from .inference import ordinary, outside_inference
from .moves import device_of_kind, keeping_bits, keeping_values, named_device


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and row scales. Like bitsandbytes, this rounds to float16 first, but not where that would overflow."""
    weight = weight.detach()
    if weight.is_floating_point() and weight.dtype not in (torch.float16, torch.bfloat16):
        rounded = weight.half()
        weight = torch.where(rounded.isinf(), weight.float(), rounded)
    codes, scales, _ = int8_vectorwise_quant(weight)
    return codes, scales


class Int8Params(Parameter):
    """A parameter that quantizes itself, in place, when it is first moved to a device, the CPU included.

    After that its data and `CB` are the codes and `SCB` holds their float32 row scales. Moves carry
    both, and dtype casts change neither. With `has_fp16_weights` it stays floating-point.
    """

    # Other libraries rebuild a weight as `Int8Params(data, **old.__dict__)`, so it holds only these and `CB`.
    SCB: Tensor | None
    has_fp16_weights: bool

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = True,
        has_fp16_weights: bool = False,
        CB: Tensor | None = None,
        SCB: Tensor | None = None,
        **kwargs: Any,
    ) -> Int8Params:
        with outside_inference():
            data = torch.empty(0) if data is None else ordinary(data.detach())
            self = new_parameter(cls, data, requires_grad and data.is_floating_point())
        self.CB = CB
        self.SCB = SCB
        self.has_fp16_weights = has_fp16_weights
        return self

    @property
    def CB(self) -> Tensor | None:
        """The codes. Storing them a second time would keep their memory alive when `data` is replaced."""
        return self.data if self.dtype is torch.int8 else None

    @CB.setter
    def CB(self, codes: Tensor | None) -> None:
        vars(self)["CB"] = None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Merely having this method turns off torch's fused transformer layers, which would read the codes as floats.
        if func is torch.nn.functional.embedding and args[1].dtype is torch.int8:
            warnings.warn(
                "This embedding returns int8 codes without their scales. If it is tied to a quantized layer, tie the "
                "other way (layer.weight = embedding.weight), or use Embedding8bit. To get codes, pass weight.data",
                stacklevel=2,
            )
        return super().__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Int8Params:
        if id(self) not in memo:
            scales = None if self.SCB is None else self.SCB.clone()
            memo[id(self)] = self._like(self.data.clone(), scales)
        copy: Int8Params = memo[id(self)]
        return copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        others = {name: value for name, value in vars(self).items() if name not in ("CB", "SCB", "has_fp16_weights")}
        return type(self), (self.data, self.requires_grad, self.has_fp16_weights, None, self.SCB), others or None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _like(self, data: Tensor, scales: Tensor | None) -> Int8Params:
        return type(self)(data, self.requires_grad, self.has_fp16_weights, SCB=scales)

    @outside_inference()
    def _quantize(self, device: Device) -> Int8Params:
        """Quantize in place on `device`, and return the weight."""
        if self.dtype is torch.int8:
            hold_codes(self, self.data.to(device), None if self.SCB is None else self.SCB.to(device))
        else:
            hold_codes(self, *quantize_weight(self.data.to(device)))
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Move the weight, quantizing it first if that is due."""
        device = named_device(*args, **kwargs)
        if self.dtype is torch.int8:
            options = {name: kwargs[name] for name in ("non_blocking", "copy") if name in kwargs}
            codes = self.data.to(device, **options)
            # An offloaded weight is rebuilt with the attributes of its placeholder, and gets its scales later.
            if self.SCB is None or (self.SCB.is_meta and not codes.is_meta):
                return self._like(codes, None)
            return self._like(codes, self.SCB.to(codes.device, **options))
        if device is None and self.requires_grad and torch.is_grad_enabled():
            return super().to(*args, **kwargs)
        if device is None or device.type == "meta" or self.has_fp16_weights:
            return self._like(self.data.to(*args, **kwargs), None)
        return self._quantize(device)

    def cpu(self) -> Any:  # type: ignore[override]
        return self.to("cpu")

    def cuda(self, device: Device = None, non_blocking: bool = False) -> Any:  # type: ignore[override]
        return self.to(device_of_kind("cuda", device), non_blocking=non_blocking)

    def xpu(self, device: Device = None, non_blocking: bool = False) -> Any:  # type: ignore[override]
        return self.to(device_of_kind("xpu", device), non_blocking=non_blocking)


torch.serialization.add_safe_globals([Int8Params])


def hold_codes(weight: Int8Params, codes: Tensor, scales: Tensor | None) -> None:
    """Replace the weight's data in place, so that the layers that share it stay tied."""
    weight.requires_grad_(False)
    weight.grad = None
    weight.data, weight.SCB = codes, scales


def restore_class(weight: Tensor, has_fp16_weights: bool) -> None:
    """Turn a plain `Parameter` back into `Int8Params`, in place. torch and old pickles both lose the class."""
    if type(weight) is Parameter:
        weight.__class__ = Int8Params
        vars(weight).setdefault("SCB", None)
        vars(weight).update(CB=None, has_fp16_weights=has_fp16_weights)


def apply_to_module(module: torch.nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """`Module._apply` for a module whose `weight` is `Int8Params`: the scales follow, and no cast touches either."""
    weight = module.weight
    assert isinstance(weight, Int8Params)
    has_fp16_weights, scales = weight.has_fp16_weights, None

    def convert_parameter(parameter: Tensor) -> Tensor:
        nonlocal scales
        if parameter is not weight:
            return convert(parameter)
        if weight.dtype is not torch.int8:
            converted = convert(weight)
            scales = getattr(converted, "SCB", None)
            return converted.data
        if weight.SCB is not None:
            scales = keeping_values(convert, weight.SCB)
        return keeping_bits(convert, weight)

    torch.nn.Module._apply(module, convert_parameter, recurse)
    result = module.get_parameter("weight")
    restore_class(result, has_fp16_weights)
    vars(result)["SCB"] = scales
