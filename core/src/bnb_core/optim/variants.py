"""Derives a constructor from another, so that a class says only what differs."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any


def derive(
    init: Callable[..., None],
    *,
    without: Collection[str] = (),
    defaults: Mapping[str, object] | None = None,
    **fixed: object,
) -> Any:
    """`init` with other `defaults`, with some options `fixed`, and `without` some in its signature.

    A fixed option that stays in the signature, as some do in bitsandbytes, accepts only its default.
    """
    changed = defaults or {}
    signature = inspect.signature(init)
    kept = [
        parameter.replace(default=changed[name]) if name in changed else parameter
        for name, parameter in signature.parameters.items()
        if name not in without
    ]
    signature = signature.replace(parameters=kept)

    def __init__(self: object, *args: object, **kwargs: object) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        for name in fixed.keys() & given.keys():
            usual = signature.parameters[name].default
            # Asking a paged optimizer to page is harmless.
            if given[name] != usual and name != "is_paged":
                raise ValueError(
                    f"{type(self).__name__} only supports {name}={usual!r}, its default; "
                    f"to choose {name}, use the class without a bit width in its name"
                )
        init(**{**changed, **given, **fixed})

    vars(__init__)["__signature__"] = signature
    return __init__


def with_bits(init: Callable[..., None], bits: int, *, listed: bool = False) -> Any:
    """`listed` keeps `optim_bits` in the signature."""
    return derive(init, without=() if listed else ("optim_bits",), optim_bits=bits)


def paged(init: Callable[..., None], *, listed: bool = False) -> Any:
    """`listed` keeps `is_paged` in the signature."""
    return derive(init, without=() if listed else ("is_paged",), is_paged=True)
