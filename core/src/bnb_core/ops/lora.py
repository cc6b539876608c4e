"""4-bit layers with LoRA adapters, as one autograd node for all the layers that share an input.

A layer computes x·Wᵀ + bias + h·Bᵀ, where h = x·Aᵀ has a few columns. The adapter's term is added in place by the GEMM
that computes it, and so is every term of the input's gradient.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.autocast import without_autocast
from .._torch.dispatch import saves_on_cpu
from .._torch.private import plain_tensors
from .._torch.versions import is_exporting
from ..backends import backend_on
from ..formats.four_bit_types import FOUR_BIT_TYPES
from ..formats.scales import Scales
from ..formats.weight4 import Weight4
from . import lora_int8
from .checks import check_memory, check_weight_memory
from .gradients import bias_gradient
from .library import internal_operator, needs_dispatcher
from .matmul4 import matmul4
from .matmul4_checks import checked_operands

_TYPES = tuple(FOUR_BIT_TYPES)
# Operators take each weight as this many tensors and this many numbers.
_TENSORS, _NUMBERS = 5, 6
# With fewer rows, no backend has one kernel for a layer and its adapter, and asking would only take time.
_FEWEST_ROWS = 96

# A layer in values that torch.compile can put in a graph: what `flat_weight` returns, the bias, and for each adapter
# its A, its B and its scaling.
Layer = tuple[list[Tensor | None], list[int], Tensor | None, list[tuple[Tensor, Tensor, float]]]


def flat_weight(weight: Weight4, int8: bool = False) -> tuple[list[Tensor | None], list[int]]:
    """`int8` is that of `matmul4`."""
    packed, (blocksize, absmax, codes, book, offset, group), (n, k), quant_type, _ = weight
    return [packed, absmax, codes, book, offset], [n, k, _TYPES.index(quant_type), blocksize, group, int(int8)]


def _weights(tensors: Sequence[Any], numbers: Sequence[int]) -> list[Weight4]:
    weights = []
    for index in range(len(numbers) // _NUMBERS):
        packed, *scales = tensors[index * _TENSORS : (index + 1) * _TENSORS]
        n, k, kind, blocksize, group, _ = numbers[index * _NUMBERS : (index + 1) * _NUMBERS]
        weights.append(Weight4(packed, Scales(blocksize, *scales, group), (n, k), _TYPES[kind]))  # type: ignore[call-arg]
    return weights


def _may_round(numbers: Sequence[int]) -> bool:
    return all(numbers[_NUMBERS - 1 :: _NUMBERS])


def lora_linear4(
    x: Tensor, dtype: torch.dtype, layers: Sequence[Layer], dropped: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Each layer's output for `x`, computed in `dtype` and returned in that of `x`. Each has at least one adapter.

    With dropout, `dropped` has what each adapter reads in place of `x`.
    """
    with without_autocast(x), plain_tensors():
        _check_ups(layers, x.device)
        rows = _as_rows(x, dtype)
        downs = [down for *_, adapters in layers for down, _, _ in adapters]
        ups = [_beside([up * scaling for _, up, scaling in adapters], 1).to(dtype) for *_, adapters in layers]
        down: Tensor | None = None
        if dropped is None and (is_exporting() or not any(each.requires_grad for each in downs)):
            hidden = rows @ _beside(downs, 0).to(dtype).T  # nothing then keeps the input
        elif dropped is None:
            down = _beside(downs, 0).to(dtype)
            # The node differentiates this itself. It is computed apart so that a checkpoint can recompute it alone.
            hidden = rows.detach() @ down.detach().T
        else:
            pairs = zip(dropped, downs, strict=True)
            hidden = _beside([_as_rows(each, dtype) @ down.to(dtype).T for each, down in pairs], 1)
        if is_exporting():
            return [y.view(*x.shape[:-1], y.shape[1]).to(x.dtype) for y in _without_node(rows, hidden, ups, layers)]
        frozen = _Frozen([each for layer in layers for each in layer[0]], [n for layer in layers for n in layer[1]])
        ys = _Adapted.apply(frozen, x.shape[:-1], rows, down, hidden, *ups, *(layer[2] for layer in layers))  # type: ignore[no-untyped-call]
        return [y.to(x.dtype) for y in ys]


def _without_node(rows: Tensor, hidden: Tensor, ups: list[Tensor], layers: Sequence[Layer]) -> Iterator[Tensor]:
    """An exported graph keeps no autograd node, so it gets operators that have gradients of their own.

    Callers cannot decide this: in code that it traces, torch 2.8's compiler claims to be exporting too.
    """
    parts = hidden.split([up.shape[1] for up in ups], 1)
    for (tensors, numbers, bias, _), part, up in zip(layers, parts, ups, strict=True):
        yield matmul4(rows, _weights(tensors, numbers)[0], bias, int8=_may_round(numbers)) + part @ up.T


def _check_ups(layers: Sequence[Layer], device: torch.device) -> None:
    """Kernels read each B. torch multiplies by each A, and so checks it."""
    for _, (n, *_), _, adapters in layers:
        for down, up, _ in adapters:
            if up.shape != (n, down.shape[0]) or up.device != device:
                raise ValueError(
                    f"LoRA's B must be {(n, down.shape[0])} on {device}, but it is {tuple(up.shape)} on {up.device}; "
                    "load the adapter that was made for this model, and move both to one device"
                )


def _as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1]).contiguous()


def _beside(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


class _Frozen(NamedTuple):
    tensors: list[Tensor | None]
    numbers: list[int]


class _Adapted(torch.autograd.Function):
    """After `hidden` come each layer's B, and then each layer's bias. `down` is None if `hidden` has a graph."""

    @staticmethod
    def forward(
        ctx: Any, frozen: _Frozen, leading: Sequence[int], x: Tensor, down: Tensor | None, hidden: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        ups, biases = list(rest[: len(rest) // 2]), list(rest[len(rest) // 2 :])
        run = torch.ops.bnb_core.lora_gemm_4bit.default if needs_dispatcher(x) else _products
        # As in `gradients`, a checkpoint must see the weights, and `save_on_cpu` must not copy them.
        ctx.held = frozen.tensors if saves_on_cpu() else None
        ctx.numbers, ctx.bias_dtypes = frozen.numbers, [None if bias is None else bias.dtype for bias in biases]
        ctx.save_for_backward(None if down is None else x, down, hidden, *ups, *(() if ctx.held else frozen.tensors))
        return tuple(run(x.view(*leading, x.shape[1]), hidden, ups, biases, *frozen))

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        count, needs = len(outer), ctx.needs_input_grad[2:]
        x, down, hidden, *saved = ctx.saved_tensors
        ups, tensors = saved[:count], ctx.held or saved[count:]
        with without_autocast(hidden), plain_tensors():
            grads = [_as_rows(grad, hidden.dtype) for grad in outer]
            if down is not None and torch.is_grad_enabled():  # a second derivative
                hidden = x @ down.T
            of_hidden = _beside([grad @ up for grad, up in zip(grads, ups, strict=True)], 1)
            parts = hidden.split([up.shape[1] for up in ups], 1)
            of_ups = [grads[at].T @ parts[at] if needs[3 + at] else None for at in range(count)]
            of_biases = [
                bias_gradient(grads[at], ctx.bias_dtypes[at]) if needs[3 + count + at] else None for at in range(count)
            ]
            of_down = of_hidden.T @ x if needs[1] else None
            of_x = _input_gradient(grads, of_hidden, down, tensors, ctx.numbers) if needs[0] else None
        return None, None, of_x, of_down, of_hidden if needs[2] else None, *of_ups, *of_biases


def _input_gradient(
    grads: list[Tensor], of_hidden: Tensor, down: Tensor | None, tensors: list[Tensor | None], numbers: list[int]
) -> Tensor:
    if torch.is_grad_enabled():
        pairs = zip(grads, _weights(tensors, numbers), strict=True)
        terms = [matmul4(grad, weight, None, True) for grad, weight in pairs]
        return sum(terms[1:], terms[0] if down is None else terms[0] + of_hidden @ down)
    run = torch.ops.bnb_core.lora_gemm_4bit_transposed.default if needs_dispatcher(grads[0]) else _transposed_sum
    total: Tensor = run(grads, of_hidden, down, tensors, numbers)
    return total


def _products(
    x: Tensor, hidden: Tensor, ups: list[Tensor], biases: list[Tensor | None], tensors: list[Any], numbers: list[int]
) -> list[Tensor]:
    ys, start, weights, int8 = [], 0, _weights(tensors, numbers), _may_round(numbers)
    with torch.no_grad():
        if int8 and lora_int8.serves(hidden, weights):
            return lora_int8.products(x, hidden, ups, biases, weights)
        for weight, up, bias in zip(weights, ups, biases, strict=True):
            n, rank = up.shape
            part = hidden.narrow(1, start, rank)
            if (y := _in_one_kernel(x, weight, bias, part, up)) is None:
                y = matmul4(x, weight, bias, int8=int8)
                y.view(len(hidden), n).addmm_(part, up.T)
            ys.append(y)
            start += rank
    return ys


def _transposed_sum(
    grads: list[Tensor], of_hidden: Tensor, down: Tensor | None, tensors: list[Any], numbers: list[int]
) -> Tensor:
    weights = _weights(tensors, numbers)
    pairs, backend = list(zip(grads, weights, strict=True)), backend_on(of_hidden.device)
    with torch.no_grad():
        if _may_round(numbers) and lora_int8.serves(of_hidden, weights):
            return lora_int8.transposed_sum(grads, of_hidden, down, weights)
        if down is None:
            total = matmul4(*pairs.pop(), None, True)
        elif (joined := _in_one_kernel(*pairs[0], None, of_hidden, down.T, True)) is not None:
            total, pairs = joined, pairs[1:]
        else:  # autocast leaves a product alone if it has `out`
            total = torch.mm(of_hidden, down, out=down.new_empty(len(of_hidden), down.shape[1]))
        for grad, weight in pairs:
            check_weight_memory(weight)
            backend.add_transposed_4bit(grad, checked_operands(grad, weight, None, True, None)[0], total)
    return total


def _in_one_kernel(
    x: Tensor, weight: Weight4, bias: Tensor | None, left: Tensor, right: Tensor, transposed: bool = False
) -> Tensor | None:
    if len(left) < _FEWEST_ROWS or needs_dispatcher(x):
        return None
    backend = backend_on(x.device)
    if bias is not None and bias.dtype not in backend.bias_dtypes:
        return None
    check_weight_memory(weight)
    check_memory("bias", bias)
    weight, bias = checked_operands(x, weight, bias, transposed, None)
    return backend.adapted_4bit(x, weight, bias, left, right, transposed)


def _fake_products(x: Tensor, hidden: Tensor, ups: list[Tensor], *rest: Any) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], len(up)) for up in ups]


def _fake_sum(grads: list[Tensor], of_hidden: Tensor, down: Tensor | None, tensors: Any, numbers: list[int]) -> Tensor:
    return grads[0].new_empty(grads[0].shape[0], numbers[1])


# These are the two halves of `_Adapted`, for compiled graphs.
_WEIGHTS = "Tensor?[] weights, int[] layouts"
internal_operator(
    f"lora_gemm_4bit(Tensor x, Tensor hidden, Tensor[] ups, Tensor?[] biases, {_WEIGHTS}) -> Tensor[]",
    _products,
    _fake_products,
)
internal_operator(
    f"lora_gemm_4bit_transposed(Tensor[] grads, Tensor of_hidden, Tensor? down, {_WEIGHTS}) -> Tensor",
    _transposed_sum,
    _fake_sum,
)
