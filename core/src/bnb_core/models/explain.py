"""Says what would serve each quantized layer of a model."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._torch.autocast import autocast_dtype
from ..backends import Route, backend_for
from ..formats.weight8 import Weight8
from ..nn import Embedding4bit, Embedding8bit, GroupedLinear4bit, Linear4bit, Linear8bitLt
from ..nn.parametrize import Bnb4bitParametrization
from ..ops.checks import FLOATS, check_choice, checked_weight

_LAYERS = Linear4bit, Linear8bitLt, GroupedLinear4bit, Embedding4bit, Embedding8bit


class Explanation(str):
    """A report to read. `routes` has the same facts by module name, with None for a layer that cannot compute yet.

    After `optimize`, `obstacles` says for each adapter, block and head why it runs as before, or None if it does not.
    """

    routes: dict[str, Route | None]
    obstacles: dict[str, str | None]

    def __repr__(self) -> str:
        return str(self)


def explain(layer_or_model: nn.Module, rows: int = 1, *, dtype: torch.dtype | None = None) -> Explanation:
    """The backend, plugin, kernel and plan that a call with `rows` rows of input would use. Nothing runs or changes.

    `dtype` is the input's, by default that of the model's floating-point parameters, or else what a weight was
    quantized from. For experts, `rows` counts each token once for every expert that it goes to.
    """
    if not isinstance(layer_or_model, nn.Module):
        raise TypeError(f"explain takes a layer or a model, but it was given a {type(layer_or_model).__name__}")
    if type(rows) is not int or rows < 1:
        raise ValueError(f"rows counts the tokens of a call, so it must be a whole number from 1, but it is {rows!r}")
    check_choice("dtype", dtype, (None, *FLOATS))
    floats = (each.dtype for each in layer_or_model.parameters() if type(each) is nn.Parameter and each.dtype in FLOATS)
    found = list(_findings(layer_or_model, rows, dtype or next(floats, None)))
    if not found:
        raise ValueError(f"This {type(layer_or_model).__name__} has no quantized layer; call bnb_core.quantize first")
    groups: dict[tuple[str, Route | str | None], list[str]] = defaultdict(list)
    for name, subject, route in found:
        groups[subject, route].append(name or "the layer")
    parts = _optimized_parts(layer_or_model)
    for name, subject, outcome, _ in parts:
        groups[subject, outcome].append(name or "the layer")
    explanation = Explanation("\n".join(_paragraph(names, *key) for key, names in groups.items()))
    explanation.routes = {name: route for name, _, route in found}
    explanation.obstacles = {name: obstacle for name, _, _, obstacle in parts}
    return explanation


def _paragraph(names: list[str], subject: str, route: Route | str | None) -> str:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"{names[0]}{others}: {subject}\n  {route or 'not quantized yet, or on the meta device'}"


def _optimized_parts(model: nn.Module) -> list[tuple[str, str, str, str | None]]:
    if not any(hasattr(vars(module).get("forward"), "is_optimized") for module in model.modules()):
        return []
    from .optimize.report import parts_of  # this imports the compiler

    return list(parts_of(model))


def _findings(model: nn.Module, rows: int, dtype: torch.dtype | None) -> Iterator[tuple[str, str, Route | None]]:
    for name, module in model.named_modules():
        if isinstance(module, _LAYERS):
            subject, route = _layer(module, rows, dtype)
            yield name, f"{type(module).__name__}{subject}", route
        for parameter, chain in getattr(module, "parametrizations", {}).items():
            if isinstance(chain[0], Bnb4bitParametrization):
                state, packed = chain[0].quant_state, chain.original
                route = backend_for(packed).route("dequantize_4bit", state.dtype or torch.float32)
                subject = f"{state.quant_type} parameter {tuple(state.shape or ())}"
                yield f"{name}.{parameter}".lstrip("."), subject, None if packed.is_meta else route


def _layer(layer: nn.Module, rows: int, dtype: torch.dtype | None) -> tuple[str, Route | None]:
    data = layer.weight
    assert isinstance(data, Tensor)
    state = getattr(data, "quant_state", None) or getattr(layer, "quant_state", None)
    if data.is_meta or not (state or data.dtype is torch.int8 or isinstance(layer, Linear8bitLt)):
        return "", None
    backend, shape = backend_for(data), tuple(state.shape if state else data.shape)
    if isinstance(layer, Embedding4bit | Embedding8bit):
        result = layer.dtype if layer.dtype in FLOATS else torch.float32
        return f" {shape}", backend.route("gather_4bit" if state else "gather_int8", result)

    dtype = getattr(layer, "compute_dtype", None) or dtype or (state and state.dtype) or torch.float16
    if isinstance(layer, Linear4bit) and dtype is torch.float32:
        dtype = autocast_dtype(data) or dtype
    x = torch.empty(rows, shape[-1], dtype=dtype, device=data.device)
    subject = f" {shape}, {rows} {'row' if rows == 1 else 'rows'} of {str(dtype).removeprefix('torch.')}"
    if isinstance(layer, Linear8bitLt):
        codes = data.detach() if data.dtype is torch.int8 else torch.empty(shape, dtype=torch.int8, device=x.device)
        weight = Weight8(codes, x.new_empty(shape[0], dtype=torch.float32))
        return subject, backend.route_int8(x, weight, layer.state.threshold)
    assert state is not None
    starts = x.new_empty(shape[0] - 1, dtype=torch.int32) if isinstance(layer, GroupedLinear4bit) else None
    packed, subject = checked_weight(state.weight(data.detach()), x.device), f", {state.quant_type}{subject}"
    if isinstance(layer, Linear4bit) and layer.int8 and backend.rotates(rows, packed):
        return subject, backend.route_rotated(x, packed)
    return subject, backend.route_matmul4(x, packed, starts=starts)
