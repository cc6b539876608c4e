"""What depends on torch's version."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Forward = TypeVar("Forward", bound=Callable[..., Any])

# Before, torch.compile did not follow subclasses of Parameter.
COMPILES_LAYERS = torch.__version__ >= "2.8"
SPLITS_LAYERS = torch.__version__ >= "2.6"
# Before, `use_mem_pool` was missing, or took the allocations of all threads.
HAS_MEMORY_POOLS = torch.__version__ >= "2.8"
# Before 2.7 nothing tells `torch.export` from the compiler, which does not trace our layers there.
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def compiled_if_possible(forward: Forward) -> Forward:
    """Run `forward` between compiled graphs where torch would fail to trace it. Elsewhere this costs nothing."""
    if COMPILES_LAYERS:
        return forward

    @functools.wraps(forward)
    def outside_the_graph(*args: Any, **kwargs: Any) -> Any:
        # `disable` imports the compiler, which eager code must not.
        return (torch.compiler.disable(forward) if torch.compiler.is_compiling() else forward)(*args, **kwargs)

    return cast(Forward, outside_the_graph)
