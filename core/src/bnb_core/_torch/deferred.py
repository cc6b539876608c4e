"""The result of a linear layer, which is computed only if something reads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .autocast import without_autocast

aten = torch.ops.aten
# A function's name, and its arguments after the tensor.
Step = tuple[Any, ...]

# What models do to logits before the loss. Each keeps the tensor deferred.
_STEPS = {aten.mul.Tensor: "mul", aten.div.Tensor: "div", aten.tanh.default: "tanh"}
_COPIES = aten.detach.default, aten.clone.default, aten._to_copy.default
_NODES = {"MulBackward0", "DivBackward0", "TanhBackward0", "ToCopyBackward0", "CloneBackward0"}


def apply_steps(values: Tensor, steps: Sequence[Step]) -> Tensor:
    for name, *arguments in steps:
        values = getattr(values, name)(*arguments)
    return values


def slope_of(step: Step, result: Tensor) -> Tensor | float:
    """The derivative of the step that gave `result`."""
    if step[0] == "tanh":
        return 1 - result.float().square()
    return 1.0 if step[0] == "to" else float(step[1] if step[0] == "mul" else 1 / step[1])


def _versions_of(operands: Sequence[Tensor | None]) -> list[int]:
    return [each._version for each in operands if each is not None]


def _on_values(name: str) -> Callable[..., Any]:
    """A method that torch does not dispatch."""
    return lambda self, *args, **kwargs: getattr(self.values_now(), name)(*args, **kwargs)


class Deferred(Tensor):
    """x·weightᵀ + bias, and then some `steps` on each element. Any other operation computes it, once.

    It works below autograd, so gradients flow through it as through any tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    operands: tuple[Tensor, Tensor, Tensor | None]
    steps: tuple[Step, ...]
    _versions: list[int]
    _values_now: Tensor | None

    @staticmethod
    def _of(operands: tuple[Any, ...], versions: list[int], steps: tuple[Step, ...], dtype: torch.dtype) -> Deferred:
        x, weight, _ = operands
        shape = *x.shape[:-1], len(weight)
        result: Deferred = Tensor._make_wrapper_subclass(Deferred, shape, dtype=dtype, device=x.device)
        result.operands, result._versions, result.steps, result._values_now = operands, versions, steps, None
        return result

    def values_now(self) -> Tensor:
        """The values, without a gradient."""
        if self._values_now is None:
            x = self.operands[0]
            if _versions_of(self.operands) != self._versions:
                raise RuntimeError(
                    "These logits are computed when they are first read, but the head or its input has been changed "
                    "in place since the forward; read the logits before that change"
                )
            with torch.no_grad(), without_autocast(x):
                self._values_now = apply_steps(torch.nn.functional.linear(*self.operands), self.steps)
        return self._values_now

    def is_its_recipe(self) -> bool:
        """Whether `operands` and `steps` give both its values and its gradient."""
        node: Any = self.grad_fn
        while node is not None and node.name() in _NODES:
            node = node.next_functions[0][0]
        unchanged = self._values_now is None and _versions_of(self.operands) == self._versions
        return unchanged and isinstance(node, _Linear._backward_cls)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, Deferred) and first._values_now is None:
            steps, dtype = None, kwargs.get("dtype") or first.dtype
            if func in _STEPS and all(isinstance(each, int | float) for each in args[1:]):
                steps = (*first.steps, (_STEPS[func], *args[1:]))
            elif func in _COPIES and dtype.is_floating_point and kwargs.get("device", first.device) == first.device:
                steps = first.steps if dtype is first.dtype else (*first.steps, ("to", dtype))
            # A detached tensor must share its source's memory. But autograd detaches the result of tanh to save it.
            if steps is not None and (func is not aten.detach.default or steps[-1:] == (("tanh",),)):
                return cls._of(first.operands, first._versions, steps, dtype)
        plain_args, plain_kwargs = tree_map_only(Deferred, Deferred.values_now, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return first if isinstance(first, Deferred) and result is first._values_now else result

    data_ptr = _on_values("data_ptr")
    untyped_storage = _on_values("untyped_storage")
    tolist = _on_values("tolist")
    numpy = _on_values("numpy")
    __reduce_ex__ = _on_values("__reduce_ex__")
    __deepcopy__ = _on_values("__deepcopy__")
    __repr__ = _on_values("__repr__")  # type: ignore[assignment]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return Deferred._of((x, weight, bias), _versions_of((x, weight, bias)), (), x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.saved_tensors[0], None, None


def deferred_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` with a frozen weight and bias in the dtype of `x`."""
    result: Tensor = _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return result
