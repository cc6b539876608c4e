"""Stores any parameter of any module in 4 bits, and decodes it when it is read."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils import parametrize
from torch.types import Device

from .._torch.dispatch import check_not_stacked
from .._torch.sharding import is_sharded
from ..functional.four_bit import dequantize_4bit, quantize_4bit
from ..functional.quant_state import QuantState
from .inference import make_ordinary, ordinary, outside_inference
from .moves import convert_state, dtype_after, follow, keeping_bits
from .params4 import Params4bit
from .saved import load_module
from .saved4 import load_packed, pop_state, saved_state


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
            check_not_stacked(quantized_param)
            follow(self.quant_state, quantized_param)
            kept.append(self._decode(quantized_param))
        return kept[0]

    @outside_inference()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Bnb4bitParametrization":
        state = self.quant_state
        convert_state(fn, state)
        dtype = dtype_after(fn, torch.float64 if self._widens else state.dtype or torch.float32)
        self._widens = dtype is torch.float64
        state.dtype = torch.float32 if self._widens else dtype
        return self


class _PackedList(parametrize.ParametrizationList):
    """Holds the packed parameter, which is saved by the module under the parameter's own name."""

    original: Tensor

    @property
    def _decoder(self) -> Bnb4bitParametrization:
        return cast(Bnb4bitParametrization, self[0])

    @outside_inference()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_PackedList":
        make_ordinary(*self.modules())
        # `Module.type` casts integers too.
        packed = self.original

        def convert(tensor: Tensor) -> Tensor:
            return keeping_bits(fn, tensor) if tensor is packed and not is_sharded(tensor) else fn(tensor)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _saved_beside(self, name: str) -> dict[str, Tensor]:
        return saved_state(name, self.original, self._decoder.quant_state)

    def _load_weight(self, name: str, saved: dict[str, Any], assign: bool) -> list[str]:
        current, statistics = self._decoder.quant_state, pop_state(name, saved)
        if name not in saved:
            return [name]
        shape, _ = current.four_bit_layout()
        packed, state = load_packed(self.original, current, shape, saved.pop(name), statistics, assign, current.dtype)
        if packed is not self.original:
            self.original = _frozen(packed, state)
        self._decoder.quant_state = state
        return []

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _load_from_state_dict(self, saved: Any, prefix: str, metadata: Any, strict: bool, *reports: Any) -> None:
        super()._load_from_state_dict(saved, prefix, metadata, False, *reports)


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
    weight = Params4bit.from_prequantized(_parameter(module, param_name), qs_dict, device=device)
    assert weight.quant_state is not None
    _register(module, param_name, weight.detach(), weight.quant_state)


def _parameter(module: nn.Module, name: str) -> Tensor:
    if parametrize.is_parametrized(module, name):
        raise TypeError(f"{name} is parametrized already; only a plain nn.Parameter can be stored in 4 bits")
    if not isinstance(parameter := getattr(module, name), nn.Parameter):
        raise TypeError(f"{name} is a {type(parameter).__name__}; only an nn.Parameter can be stored in 4 bits")
    return parameter.detach()


def _frozen(packed: Tensor, state: QuantState) -> nn.Parameter:
    if is_sharded(packed):
        return nn.Parameter(packed, False)
    packed = ordinary(packed).view(-1, 1)
    # A plain parameter would let a dtype cast round floating-point storage.
    return Params4bit.from_packed(packed, state) if packed.is_floating_point() else nn.Parameter(packed, False)


@outside_inference()
def _register(module: nn.Module, name: str, packed: Tensor, state: QuantState) -> None:
    setattr(module, name, _frozen(packed, state))
    parametrize.register_parametrization(module, name, Bnb4bitParametrization(state), unsafe=True)
    attach(module, name)


def attach(module: nn.Module, name: str) -> None:
    """Make a parameter that was given a `Bnb4bitParametrization` save, load and decode once in each forward."""
    if not _packed_lists(module):
        module.register_forward_pre_hook(_start_keeping)
        # Activation checkpointing ends a recomputation by raising.
        module.register_forward_hook(_stop_keeping, always_call=True)
        _teach_saving(type(module))
    module.get_submodule(f"parametrizations.{name}").__class__ = _PackedList


def _packed_lists(module: nn.Module) -> dict[str, _PackedList]:
    chains = getattr(module, "parametrizations", {})
    return {name: chain for name, chain in chains.items() if isinstance(chain, _PackedList)}


def _start_keeping(module: nn.Module, args: object) -> None:
    for chain in () if is_compiling() else _packed_lists(module).values():
        chain._decoder._kept = []


def _stop_keeping(module: nn.Module, args: object, output: object) -> None:
    for chain in () if is_compiling() else _packed_lists(module).values():
        chain._decoder._kept = None


def _teach_saving(own_class: Any) -> None:
    """torch gives each parametrized module a class of its own. Hooks would not do: the user's must come outside."""

    def save(module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super(own_class, module)._save_to_state_dict(destination, prefix, keep_vars)
        for name, chain in _packed_lists(module).items():
            for key, tensor in {name: chain.original, **chain._saved_beside(name)}.items():
                destination[prefix + key] = tensor if keep_vars else tensor.detach()

    def load(module: nn.Module, *args: Any) -> None:
        load_module(module, _packed_lists(module), super(own_class, module)._load_from_state_dict, *args)

    own_class._save_to_state_dict, own_class._load_from_state_dict = save, load
