"""Stores any parameter of any module in 4 bits, and decodes it when it is read."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils import parametrize
from torch.types import Device

from .._torch.sharding import is_sharded
from ..functional.four_bit import dequantize_4bit, quantize_4bit
from ..functional.quant_state import QuantState
from .moves import convert_state, dtype_after, follow, keeping_bits
from .params4 import Params4bit
from .saved4 import copy_in_place


class Bnb4bitParametrization(nn.Module):
    """Decodes a packed parameter. The scales follow the module's moves, and the result's dtype its casts."""

    def __init__(self, quant_state: QuantState) -> None:
        super().__init__()
        self.quant_state = quant_state
        # Decoding ends at float32, so a module cast to float64 widens that.
        self._widens = False
        # The value that one forward has decoded, if any; None between forwards.
        self._kept: list[Tensor] | None = None

    def _decode(self, packed: Tensor) -> Tensor:
        values = dequantize_4bit(packed, self.quant_state)
        return values.double() if self._widens else values

    def forward(self, quantized_param: Tensor) -> Tensor:
        if is_compiling():
            return self._decode(quantized_param)
        kept = [] if self._kept is None else self._kept
        if not kept:
            follow(self.quant_state, quantized_param)
            kept.append(self._decode(quantized_param))
        return kept[0]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Bnb4bitParametrization":
        state = self.quant_state
        convert_state(fn, state)
        dtype = dtype_after(fn, torch.float64 if self._widens else state.dtype or torch.float32)
        self._widens = dtype is torch.float64
        state.dtype = torch.float32 if self._widens else dtype
        return self


class _PackedList(parametrize.ParametrizationList):
    """Holds the packed parameter, which `Module.type` would cast although it is of integers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_PackedList":
        packed = self.original

        def convert(tensor: Tensor) -> Tensor:
            return keeping_bits(fn, tensor) if tensor is packed and not is_sharded(tensor) else fn(tensor)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """Quantize a parameter of any shape where it is, and freeze it."""
    options = blocksize, compress_statistics, quant_type
    _register(module, param_name, *quantize_4bit(_parameter(module, param_name), None, None, *options))


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: Device
) -> None:
    """The same for a parameter that holds packed data already. `qs_dict` has the keys that were saved beside it."""
    _register(module, param_name, *_from_saved(_parameter(module, param_name), qs_dict, device))


def _parameter(module: nn.Module, name: str) -> Tensor:
    if parametrize.is_parametrized(module, name):
        raise TypeError(f"{name} is parametrized already; only a plain nn.Parameter can be stored in 4 bits")
    if not isinstance(parameter := getattr(module, name), nn.Parameter):
        raise TypeError(f"{name} is a {type(parameter).__name__}; only an nn.Parameter can be stored in 4 bits")
    return parameter.detach()


def _from_saved(packed: Tensor, statistics: Mapping[str, Any], device: Device) -> tuple[Tensor, QuantState]:
    weight = Params4bit.from_prequantized(packed, statistics, device=device)
    assert weight.quant_state is not None
    return weight.detach().view(-1, 1), weight.quant_state


def _frozen(packed: Tensor, state: QuantState) -> nn.Parameter:
    # A plain parameter would let a dtype cast round floating-point storage.
    return Params4bit.from_packed(packed, state) if packed.is_floating_point() else nn.Parameter(packed, False)


def _register(module: nn.Module, name: str, packed: Tensor, state: QuantState) -> None:
    if not any(_decoders(module)):
        module.register_forward_pre_hook(_start_keeping)
        # Activation checkpointing ends a recomputation by raising.
        module.register_forward_hook(_stop_keeping, always_call=True)
        if hasattr(module, "register_state_dict_post_hook"):
            module.register_state_dict_post_hook(_save)
            module.register_load_state_dict_pre_hook(_load)
        else:  # torch 2.4
            module._register_state_dict_hook(_save)
            module._register_load_state_dict_pre_hook(_load, with_module=True)
    setattr(module, name, _frozen(packed, state))
    parametrize.register_parametrization(module, name, Bnb4bitParametrization(state), unsafe=True)
    module.get_submodule(f"parametrizations.{name}").__class__ = _PackedList


def _decoders(module: nn.Module) -> Iterator[tuple[str, Any, Bnb4bitParametrization]]:
    """Each quantized parameter's name, its list of parametrizations, and the first of those."""
    for name, chain in getattr(module, "parametrizations", {}).items():
        if isinstance(chain[0], Bnb4bitParametrization):
            yield name, chain, chain[0]


def _start_keeping(module: nn.Module, args: object) -> None:
    for _, _, decoder in () if is_compiling() else _decoders(module):
        decoder._kept = []


def _stop_keeping(module: nn.Module, args: object, output: object) -> None:
    for _, _, decoder in () if is_compiling() else _decoders(module):
        decoder._kept = None


def _save(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    """Save each parameter under its own name, with the keys of a 4-bit layer's weight."""
    for name, _, decoder in _decoders(module):
        state_dict[prefix + name] = state_dict.pop(f"{prefix}parametrizations.{name}.original")
        saved = decoder.quant_state.as_dict(packed=True)
        state_dict.update({f"{prefix}{name}.{key}": tensor for key, tensor in saved.items()})


def _load(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool,
    missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
) -> None:  # fmt: skip
    for name, chain, _ in _decoders(module):
        key = prefix + name
        statistics = {each: state_dict.pop(each) for each in list(state_dict) if each.startswith(key + ".")}
        if key not in state_dict:
            missing_keys.append(key)
        else:
            try:
                _load_one(chain, state_dict.pop(key), statistics, metadata.get("assign_to_params_buffers", False))
            except ValueError as error:
                error_msgs.append(f"While loading {key}: {error}")
        # torch goes on to look for this key.
        state_dict[f"{prefix}parametrizations.{name}.original"] = chain.original


def _load_one(chain: Any, data: Tensor, statistics: Mapping[str, Any], assign: bool) -> None:
    """Load packed data with its statistics, or floating-point data, which is quantized as the present value was."""
    if not isinstance(data, Tensor):
        raise ValueError(f"it must be a tensor, but it is a {type(data).__name__}")
    original, current = chain.original, chain[0].quant_state
    assign = assign or original.is_meta
    device = data.device if assign else original.device
    if statistics or not data.is_floating_point():
        packed, state = _from_saved(data, statistics, device)
    else:
        options = current.blocksize, current.nested, current.quant_type, original.dtype
        packed, state = quantize_4bit(data.to(device), None, None, *options)
    if state.shape != current.shape:
        raise ValueError(f"its shape is {state.shape}, but the module's is {current.shape}")
    if not assign:
        state.dtype = current.dtype
        if copy_in_place(original, current, packed, state):
            return
        packed, state = packed.clone(), copy.deepcopy(state)
    chain.original, chain[0].quant_state = _frozen(packed, state), state
