"""torch.compile for a function that must run whether it compiles or not. Importing this imports the compiler."""

import functools
import itertools
import logging
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dynamo import exc
from torch._functorch import config as functorch_config
from torch._guards import TracingContext

from .inductor import Wrapping, compile_by_inductor

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

# Graphs for one function. Lengths, batch sizes, masks and adapters each add a few.
MOST_GRAPHS = 16


def _known_to(config: Any, **settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if hasattr(config, name)}


_SETTINGS = _known_to(
    torch._dynamo.config,
    recompile_limit=MOST_GRAPHS,
    # DDP would cut a graph at its buckets, which a block is too small to gain from.
    optimize_ddp=False,
    # Or else a change of adapter would go unnoticed under FSDP.
    skip_fsdp_guards=False,
    # transformers sets variables inside its blocks. The backward need not set them again.
    skip_fwd_side_effects_in_bwd_under_checkpoint=True,
)
_BACKWARD = _known_to(
    functorch_config,
    # Or else it could not run twice, as with `retain_graph`.
    donated_buffer=False,
    # If it is compiled with its forward, it fails while there is still a way out.
    force_non_lazy_backward_lowering=True,
    # That cache knows our functions only by name, and a hit skips `compile_by_inductor`'s steps. Inductor's own stays.
    enable_autograd_cache=False,
    enable_remote_autograd_cache=False,
)
_numbers = itertools.count()
_log = logging.getLogger("bnb_core")


def compiler_named(name: str, wrapping: Wrapping | None = None) -> Compiler:
    """One of torch.compile's backends. Only Inductor takes a `wrapping`."""
    if name not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"compiler must be None or a backend of torch.compile, such as 'inductor', but it is {name!r}")
    backend: Any = torch._dynamo.lookup_backend(name)
    return functools.partial(compile_by_inductor, wrapping=wrapping) if name == "inductor" else backend


def is_never_changed(node: fx.Node) -> bool:
    """Whether the tensor of a node that torch.compile traced is changed in place nowhere in the graph."""
    value = node.meta.get("example_value")
    return isinstance(value, Tensor) and value._version == 0


class Compiled:
    """Calls `function` as one graph. After a failure, it uses the graphs that it has, and runs other calls eagerly."""

    def __init__(self, function: Callable[..., Any], compiler: Compiler, dynamic: bool | None = None) -> None:
        self.graphs = 0
        self.failure: str | None = None
        # torch keeps graphs, their limit and the sizes that it has seen with a function's code and name.
        name = f"{function.__name__}_{next(_numbers)}"
        self._function = types.FunctionType(function.__code__.replace(co_name=name), function.__globals__)

        def counted(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            with functorch_config.patch(_BACKWARD):
                result = compiler(graph, inputs)
            if facts := TracingContext.get().fw_metadata:
                facts.bw_donated_idxs = facts.bw_donated_idxs or []  # torch takes None for some
            self.graphs += 1
            return result

        self._run = torch.compile(self._function, backend=counted, fullgraph=True, dynamic=dynamic)

    def __call__(self, *args: Any) -> Any:
        if self.failure:
            return self._run(*args)
        try:
            with torch._dynamo.config.patch(_SETTINGS):
                return self._run(*args)
        except exc.FailOnRecompileLimitHit:
            failure = f"calls needed more than {MOST_GRAPHS} graphs"
        except (exc.TorchDynamoException, AssertionError) as error:
            _log.debug("%s did not compile", self._function.__name__, exc_info=True)
            cause = getattr(error, "inner_exception", error)
            failure = f"{type(cause).__name__}: {next(iter(str(cause).strip().splitlines()), '')}"
        # If the arguments are at fault, this raises the ordinary error, and a later call compiles.
        result = self._function(*args)
        self.failure = failure
        self._run = torch._dynamo.run(self._function) if self.graphs else self._function
        return result
