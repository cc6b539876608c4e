"""What a decoding step needs of torch's insides, so that a CUDA graph can hold it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config as inductor_config
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .compiler import Compiled, Compiler, _known_to

# Compile this dimension for any size from the start.
mark_dynamic = torch._dynamo.maybe_mark_dynamic
# Runs a function's compiled graphs. Where none fits, it runs the function itself, and compiles nothing.
without_compiling = torch._dynamo.run

_TRACING = _known_to(
    torch._dynamo.config,
    # Blocks differ in their number. One that reads it would otherwise need a graph of its own.
    allow_unspec_int_on_nn_module=True,
    specialize_float=True,
    # An operation that waits for the device must end the compilation.
    capture_scalar_outputs=False,
    capture_dynamic_output_shape_ops=False,
)
_INDUCTOR = _known_to(inductor_config, size_asserts=False, alignment_asserts=False)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten


class NeedsHostError(RuntimeError):
    """An operation cannot be repeated without the host."""


class _RefusingHost(TorchDispatchMode):
    """Raises before an operation that no CUDA graph can hold, and names it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is _aten.index.Tensor:
            waits = any(each is not None and each.dtype is torch.bool for each in args[1])
        elif op is _aten._to_copy.default:
            waits = kwargs.get("device", args[0].device).type != args[0].device.type
        elif op is _aten.copy_.default:
            waits = isinstance(args[1], Tensor) and args[0].device != args[1].device
        else:
            waits = not _WAITING.isdisjoint(op.tags) and "output_size" not in kwargs
        if waits:
            raise NeedsHostError(f"{op} waits for the device")
        return op(*args, **kwargs)


class _FillingScalars(TorchFunctionMode):
    """`torch.tensor` copies even one number from the host, as transformers has it do for eager attention's mask."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            function, args = torch.full, ((), args[0])
        return function(*args, **kwargs or {})


@contextmanager
def without_host() -> Iterator[None]:
    """Operations that need the host are replaced, or else raise."""
    with _FillingScalars(), _RefusingHost():  # type: ignore[no-untyped-call]
        yield


@contextmanager
def for_compiled_code() -> Iterator[None]:
    """Suspends `without_host`."""
    with _disable_current_modes(), _pop_mode_temporarily():
        yield


class CompiledStep(Compiled):
    """For calls without gradients. `rewrite` edits each traced graph before it is compiled."""

    def __init__(self, function: Callable[..., Any], rewrite: Callable[[fx.GraphModule], None], compiler: Compiler):
        def compile_graph(traced: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            for node in traced.graph.nodes:
                if node.op != "placeholder" and _is_from_data(node.meta.get("example_value")):
                    raise NeedsHostError(f"{node.name} waits for the device")
            rewrite(traced)
            with inductor_config.patch(_INDUCTOR):
                return compiler(traced, inputs)

        super().__init__(function, compile_graph)
        self.if_compiled = without_compiling(self._function)

    def __call__(self, *args: Any) -> Any:
        with torch._dynamo.config.patch(_TRACING):
            return super().__call__(*args)


def _is_from_data(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    is_symbolic = isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and bool(free_unbacked_symbols(value))


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place, but for one through `data` or under inference mode."""
    return 0 if tensor.is_inference() else tensor._version
