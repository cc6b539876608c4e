"""Registers Python functions as `torch.ops.bnb_core` operators."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from .checks import check_out

P = ParamSpec("P")
R = TypeVar("R")

_library = torch.library.Library("bnb_core", "DEF")
# A tensor class that overrides this wraps other tensors, or is fake.
PLAIN_DISPATCH = Tensor.__torch_dispatch__


class Operator(NamedTuple):
    """A schema, its implementation for every device, and the one that computes only shapes."""

    schema: str
    function: Callable[..., Any]
    fake: Callable[..., Any]

    def register(self, library: torch.library.Library) -> Callable[..., Any]:
        name = self.schema.partition("(")[0]
        library.define(self.schema)
        library.impl(name, self.function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{library.ns}::{name}", self.fake, lib=library)
        packet, _, overload = name.partition(".")
        registered: Callable[..., Any] = getattr(getattr(getattr(torch.ops, library.ns), packet), overload or "default")
        return registered


# Every operator defined so far, so that they can be registered under another namespace too.
OPERATORS: list[Operator] = []


def needs_dispatcher(tensor: Tensor) -> bool:
    """Whether a call must go through `torch.ops`: it is being traced, or `tensor` has no memory of its own."""
    return is_compiling() or type(tensor).__torch_dispatch__ is not PLAIN_DISPATCH or tensor.is_meta or is_tracing()


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register the decorated function under `schema`, with `fake` as its shape-only implementation.

    Calling the result skips torch's dispatcher, which costs more than a launch, unless the first
    tensor `needs_dispatcher`. That tensor must be passed by position.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        OPERATORS.append(Operator(schema, function, fake))
        registered: Callable[P, R] = OPERATORS[-1].register(_library)
        arguments = schema.partition("(")[2].split(", ")
        first = next(position for position, argument in enumerate(arguments) if argument.startswith("Tensor"))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            return (registered if needs_dispatcher(args[first]) else function)(*args, **kwargs)

        return call

    return decorate


def fake_out(fake: Callable[..., Tensor]) -> Callable[..., None]:
    """The shape-only implementation of an `.out` overload, whose last argument receives the result."""

    def check(*args: Any) -> None:
        result = fake(*args[:-1])
        check_out("out", args[-1], result.dtype, result.shape, result.device)

    return check
