"""Differentiates the products, in both directions and to any order. Each is linear in its input, plus a bias."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.autocast import without_autocast
from .._torch.dispatch import PlainFunction, has_tangents, saves_on_cpu, unwrap_if_dead, version_of


class Derivative(NamedTuple):
    """How to differentiate an operator whose first argument is its input.

    `product(v, transposed, *args)` is the operator's linear part, or the transpose of that, applied to `v`. It gets
    the arguments after the input, without the bias, and is itself differentiable.
    """

    product: Callable[..., Tensor]
    # The positions of the bias, and of a floating-point weight that is trained, among the operator's arguments.
    bias: int | None = None
    weight: int | None = None

    def is_needed(self, args: Sequence[Any]) -> bool:
        if has_tangents():
            return True
        inputs = (args[position] for position in (0, self.bias, self.weight) if position is not None)
        return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return _rows(grad).sum(0, dtype=torch.promote_types(dtype, grad.dtype))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    with without_autocast(grad):  # torch.compile runs a backward under its forward's autocast
        return _rows(grad).T @ _rows(x)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _keep(ctx: Any, derivative: Derivative, args: list[Any], y: Tensor) -> None:
    (_, bias, trained), forward_too, bias_form = derivative, has_tangents(), None
    if trained is None or not (forward_too or args[trained].requires_grad):
        args[0] = None
    if bias is not None and args[bias] is not None:
        args[bias], bias_form = None, (args[bias].shape, args[bias].dtype)
    # Saving is how activation checkpointing comes to see a weight. But `save_on_cpu` would copy it to the host in vain,
    # and torch refuses to save what was made in inference mode, so those weights are only held.
    offloading, saved, tensors, held = saves_on_cpu(), [], [], []
    for position, tensor in enumerate(args):
        if tensor is None or not isinstance(tensor, Tensor) or (position and tensor.is_inference()):
            continue
        if offloading and position and not tensor.requires_grad:
            held.append((tensor, version_of(tensor)))
        else:
            args[position] = None
            saved.append(position)
            tensors.append(tensor)
    ctx.kept = derivative, args, saved, held, bias_form
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    if forward_too:
        ctx.y_form = y.shape, y.dtype
        ctx.save_for_forward(*tensors)


def _kept(ctx: Any) -> tuple[Derivative, list[Any], Any]:
    """The derivative, the arguments that it needs, and the bias's shape and dtype."""
    derivative, [*args], saved, held, bias_form = ctx.kept
    for tensor, version in held:
        if version_of(tensor) != version:
            raise RuntimeError("A quantized weight that a gradient needs has been modified by an inplace operation")
    for position, tensor in zip(saved, ctx.saved_tensors, strict=True):
        args[position] = unwrap_if_dead(tensor)
    return derivative, args, bias_form


class _Differentiable(PlainFunction):
    """Takes the function that computes the operator, its derivative, and then its arguments."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], derivative: Derivative, *args: Any) -> Tensor:
        y = run(*args)
        _keep(ctx, derivative, [*args], y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        grads: list[Tensor | None] = [None] * len(needs)
        if grad is None:
            return None, None, *grads
        (product, bias, weight), (x, *args), bias_form = _kept(ctx)
        if needs[0]:
            grads[0] = product(grad, True, *args)
        if bias is not None and needs[bias]:
            shape, dtype = bias_form
            grads[bias] = bias_gradient(grad, dtype).view(shape)
        if weight is not None and needs[weight]:
            grads[weight] = weight_gradient(grad, x)
        return None, None, *grads

    @staticmethod
    def jvp(ctx: Any, *all_tangents: Any) -> Tensor:
        (product, bias, weight), (x, *args), _ = _kept(ctx)
        (shape, dtype), tangents = ctx.y_form, all_tangents[2:]
        terms = [] if tangents[0] is None else [product(tangents[0], False, *args)]
        if bias is not None and tangents[bias] is not None:
            terms.append(tangents[bias].reshape(-1).to(dtype).expand(shape).clone())
        if weight is not None and tangents[weight] is not None:
            with without_autocast(x):
                terms.append(x @ tangents[weight].to(dtype).T)
        if not terms:
            raise NotImplementedError("A quantized weight and its scales have no derivative; give them no tangent")
        total: Tensor = sum(terms[1:], terms[0])
        return total


differentiable: Callable[..., Any] = _Differentiable.apply  # type: ignore[attr-defined]
