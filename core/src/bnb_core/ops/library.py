"""Registers Python functions as `torch.ops.bnb_core` operators."""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch.dispatch import (
    apply_in_dispatcher,
    arguments_of,
    below_autograd,
    has_storage,
    is_watched,
    register_vmap,
    traceable,
)
from .checks import check_memory, check_out
from .flops import count_as_product
from .gradients import Derivative, differentiable

P = ParamSpec("P")
R = TypeVar("R")

_library = torch.library.Library("bnb_core", "DEF")
_TENSOR_TYPES = "Tensor", "Optional[Tensor]"
# A tensor class that overrides this wraps other tensors, or is fake.
PLAIN_DISPATCH = Tensor.__torch_dispatch__


def needs_dispatcher(tensor: Tensor, *others: Tensor | None) -> bool:
    """Whether a call must go through `torch.ops`: something is watching, or a tensor has no memory of its own."""
    if is_compiling() or is_watched() or type(tensor).__torch_dispatch__ is not PLAIN_DISPATCH or tensor.is_meta:
        return True
    for other in others:
        if other is not None and type(other).__torch_dispatch__ is not PLAIN_DISPATCH:
            return True
    return not has_storage(tensor)


class Operator(NamedTuple):
    """A schema, its implementation for every device, and the one that computes only shapes.

    Without a `derivative`, its results never require a gradient. `rowwise` says that its first argument may have more
    leading dimensions, whose items do not affect each other. `is_product` says that it multiplies that by a matrix.
    """

    schema: str
    function: Callable[..., Any]
    fake: Callable[..., Any]
    derivative: Derivative | None = None
    rowwise: bool = False
    is_product: bool = False

    def register(self, library: torch.library.Library) -> Callable[..., Any]:
        return _Registered(self, library).registered


class _Registered:
    """An operator in one namespace."""

    def __init__(self, operator: Operator, library: torch.library.Library) -> None:
        self._operator, name = operator, operator.schema.partition("(")[0]
        library.define(operator.schema)
        base, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, library.ns), base)
        self.registered: Callable[..., Any] = getattr(packet, overload or "default")
        arguments = arguments_of(self.registered)
        self._defaults = tuple(each.default_value for each in arguments)
        self._is_tensor = [str(each.type) in _TENSOR_TYPES for each in arguments]
        tensors = [(at, each.name) for at, each in enumerate(arguments) if self._is_tensor[at]]
        # A differentiable product checks its operands only when they change.
        self._to_check = [] if operator.derivative else tensors

        library.impl(name, self._compute, "CompositeExplicitAutograd")
        library.impl(name, self._differentiate, "Autograd")
        torch.library.register_fake(f"{library.ns}::{name}", operator.fake, lib=library)
        if operator.rowwise or operator.derivative:
            register_vmap(f"{library.ns}::{name}", self._batched, library)
        if operator.is_product:
            count_as_product(packet)

    def call(self, *args: Any) -> Any:
        """What `registered` does, without the dispatcher where nothing needs it."""
        if needs_dispatcher(*compress(args, self._is_tensor)):
            return self.registered(*map(traceable, args))
        return self._apply(self._compute, args) if self._operator.derivative else self._compute(*args)

    def _compute(self, *args: Any) -> Any:
        for at, name in self._to_check:
            if at < len(args):
                check_memory(name, args[at])
        return self._operator.function(*args)

    def _apply(self, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        derivative = self._operator.derivative
        if derivative and derivative.is_needed(args := args + self._defaults[len(args) :]):
            return apply_in_dispatcher(differentiable, run, derivative, *args)
        return run(*args)

    def _differentiate(self, *args: Any) -> Any:
        # Compiled graphs come this way, and a second pass through the dispatcher would cost them as much as a launch.
        direct = self._operator.derivative and not needs_dispatcher(*compress(args, self._is_tensor))
        return self._apply(self._compute if direct else self._redispatch, args)

    def _redispatch(self, *args: Any) -> Any:
        with below_autograd():
            return self.registered(*args)

    def _batched(self, info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        """The rule for `vmap`."""
        at = [dim if isinstance(arg, Tensor) else None for arg, dim in zip(args, dims, strict=True)]
        if self._operator.rowwise and at[0] is not None and all(dim is None for dim in at[1:]):
            return self.call(args[0].movedim(at[0], 0), *args[1:]), 0
        items = (
            [arg if dim is None else arg.select(dim, item) for arg, dim in zip(args, at, strict=True)]
            for item in range(info.batch_size)
        )
        return torch.stack([self.call(*each) for each in items]), 0


# Every operator defined so far, so that they can be registered under another namespace too.
OPERATORS: list[Operator] = []


def operator(schema: str, fake: Callable[..., Any], **traits: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register the decorated function under `schema`. `fake` and the `traits` are fields of `Operator`.

    Calling the result skips torch's dispatcher, which costs more than a launch, unless the call `needs_dispatcher`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        OPERATORS.append(Operator(schema, function, fake, **traits))
        found = _Registered(OPERATORS[-1], _library)
        registered, eager = found.registered, found.call

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return registered(*args, **kwargs) if is_compiling() or kwargs else eager(*args)

        return call

    return decorate


def internal_operator(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an operator for the graphs of `optimize` alone. `function` must record no gradients."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"bnb_core::{name}", fake, lib=_library)
    return getattr(torch.ops.bnb_core, name).default


def fake_out(fake: Callable[..., Tensor]) -> Callable[..., None]:
    """The shape-only implementation of an `.out` overload, whose last argument receives the result."""

    def check(*args: Any) -> None:
        result = fake(*args[:-1])
        check_out("out", args[-1], result.dtype, result.shape, result.device)

    return check
