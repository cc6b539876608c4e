"""The operators that `optimize` puts into the compiled blocks of a decoding step. They have no gradients."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.autocast import without_autocast
from .._torch.private import plain_tensors
from ..backends import backend_on
from ..backends.reference.decoding import add_terms
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.projection import Projection
from ..formats.scales import Scales
from ..formats.weight4 import Weight4
from .checks import FLOATS, check_memory, check_weight_memory
from .library import internal_operator
from .matmul4 import matmul4
from .matmul4_checks import checked_operands
from .prepared import recall, remember

_TYPES = tuple(FOUR_BIT_TYPES)
_TENSORS, _NUMBERS = 9, 4


def flat_layers(layers: Sequence[Projection]) -> tuple[list[Any], list[int], list[float]]:
    """The last three arguments of `project_4bit`. Nested scales must be in groups of 256."""
    tensors = [each for layer in layers for each in (*layer.weight.tensors[:5], *layer[1:5])]
    numbers = [n for w, *_ in layers for n in (*w.shape, _TYPES.index(w.quant_type), w.scales.blocksize)]
    return tensors, numbers, [float(layer.scaling) for layer in layers]


def _layers(tensors: Sequence[Any], numbers: Sequence[int], scalings: Sequence[float]) -> Iterator[Projection]:
    for at, scaling in enumerate(scalings):
        packed, absmax, codes, book, offset, bias, residual, down, up = tensors[at * _TENSORS : (at + 1) * _TENSORS]
        n, k, kind, blocksize = numbers[at * _NUMBERS : (at + 1) * _NUMBERS]
        weight = Weight4(packed, Scales(blocksize, absmax, codes, book, offset), (n, k), _TYPES[kind])
        yield Projection(weight, bias, residual, down, up, scaling)


def _dense(name: str, tensor: Any, shape: Sequence[int], dtypes: Sequence[torch.dtype], like: Tensor) -> Tensor:
    if tensor is None or tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != like.device:
        found = None if tensor is None else f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        raise ValueError(f"{name} must be {tuple(shape)} of one of {dtypes} on {like.device}, but it is {found}")
    check_memory(name, tensor)
    dense: Tensor = tensor.contiguous()
    return dense


def _checked(x: Tensor, layer: Projection) -> Projection:
    weight, bias, residual, down, up, scaling = layer
    operands, (n, k) = (*weight.tensors, bias), weight.shape
    settings = x.device, x.dtype, x.shape[-1:], n, k, weight.quant_type, weight.scales.blocksize
    is_known, facts = recall(weight.scales.absmax, "projection", operands, settings)
    if not is_known:
        check_weight_memory(weight)
        check_memory("bias", bias)
        weight, bias = checked_operands(x, weight, bias, False, None)
        if all(dense is given for dense, given in zip((*weight.tensors, bias), operands, strict=True)):
            remember(weight.scales.absmax, "projection", facts, True)
    if residual is not None:
        residual = _dense("The residual", residual, (*x.shape[:-1], n), (x.dtype,), x)
    if down is not None:
        down = _dense("LoRA's A", down, (down.shape[0], k), FLOATS, x)
        up = _dense("LoRA's B", up, (n, down.shape[0]), (down.dtype,), x)
    return Projection(weight, bias, residual, down, up, scaling)


def project(x: Tensor, layers: Iterable[Projection]) -> list[Tensor]:
    """`project_4bit` without torch's dispatcher."""
    check_memory("The input", x)
    with plain_tensors():
        x = x.contiguous()
        checked = [_checked(x, layer) for layer in layers]
        if x.numel() and (results := backend_on(x.device).project_4bit(x, checked)) is not None:
            return results
        with torch.no_grad(), without_autocast(x):
            return [add_terms(matmul4(x, layer.weight, layer.bias), x, layer) for layer in checked]


def _project(x: Tensor, *flat: Any) -> list[Tensor]:
    return project(x, _layers(*flat))


def _fake_project(x: Tensor, tensors: Any, numbers: list[int], scalings: Any) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], n) for n in numbers[::_NUMBERS]]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, place: Tensor, mask: Tensor, scale: float
) -> Tensor:
    (batch, shared, places, width), heads, dtype = keys.shape, query.shape[1], (keys.dtype,)
    if heads % shared or not (keys.is_contiguous() and values.is_contiguous()):
        raise ValueError(f"The cache must be contiguous, and its {shared} heads must divide the query's {heads}")
    _dense("The cache's keys", keys, keys.shape, FLOATS, query)
    _dense("The cache's values", values, (batch, shared, places, values.shape[-1]), dtype, query)
    operands = (
        _dense("The query", query, (batch, heads, 1, width), dtype, query),
        _dense("The key", key, (batch, shared, 1, width), dtype, query),
        _dense("The value", value, (batch, shared, 1, values.shape[-1]), dtype, query),
        keys,
        values,
        _dense("The place", place, (1,), (torch.int64,), query),
        _dense("The mask", mask, (1 if len(mask) == 1 else batch, 1, 1, places), (torch.bool,), query),
    )
    with torch.no_grad(), without_autocast(query):
        return backend_on(query.device).attend(*operands, scale)


def _fake_attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


project_4bit = internal_operator(
    "project_4bit(Tensor x, Tensor?[] tensors, int[] layouts, float[] scalings) -> Tensor[]", _project, _fake_project
)
attend = internal_operator(
    "attend(Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor place, Tensor mask, "
    "float scale) -> Tensor",
    _attend,
    _fake_attend,
)
