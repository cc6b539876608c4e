"""Inductor, with a say in how each forward and backward graph that it has compiled is run."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from .attention import avoiding_cudnn

# A compiled graph. It empties its list of inputs, so that each is freed after its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]
# Reads a graph of operators, and whether it is a backward. Returns what wraps its compiled form, if anything does.
Wrapping = Callable[[fx.Graph, bool], Callable[[Boxed], Boxed] | None]

# Weighing whether to pad a product ties a graph to a range of lengths, and ours are not Inductor's to pad.
_SETTINGS = {"fallback_random": True, "shape_padding": False}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def compile_by_inductor(traced: fx.GraphModule, inputs: list[Any], wrapping: Wrapping | None = None) -> Any:
    """The result draws the random numbers that eager code would."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    from .overwriting import overwrite_operands

    def inner(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        _keep_no_idle_random_state(module)
        wrap = wrapping and wrapping(module.graph, kwargs.get("is_backward", False))
        overwrite_operands(module.graph)
        module.recompile()
        compiled: Any = compile_fx_inner(module, *args, **kwargs)
        if wrap and getattr(compiled, "current_callable", None) and not compiled.mutated_inputs:
            compiled.current_callable = wrap(compiled.current_callable)
        return compiled

    with avoiding_cudnn(attends_over_any_length(traced)):
        return compile_fx(traced, inputs, inner, _SETTINGS)


def attends_over_any_length(traced: fx.GraphModule) -> bool:
    """Whether it has an attention whose queries or keys have no fixed length."""
    for module in traced.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                values = (each.meta.get("example_value") for each in node.all_input_nodes)
                lengths = [each.shape[-2] for each in values if isinstance(each, Tensor) and each.ndim > 1]
                if not all(map(is_concrete_int, lengths)):
                    return True
    return False


def _draws(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Attention counts as random in torch, even without dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    names = [each.name for each in target._schema.arguments]
    return "dropout_p" not in names or (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p", 0) != 0


def _keep_no_idle_random_state(module: fx.GraphModule) -> None:
    """A checkpoint saves and restores the generator around attention, which no CUDA graph can hold."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is run_with_rng_state and not _draws(node.args[1], node.args[2:], node.kwargs):
            node.target, node.args = node.args[1], node.args[2:]
        elif node.target is run_and_save_rng_state and not _draws(node.args[0], node.args[1:], node.kwargs):
            items = {item.args[1]: item for item in node.users}
            if len(items) == 2:
                state, result = items[0], items[1]
                device = node.all_input_nodes[0].meta["val"].device
                node.target, node.args, node.meta = node.args[0], node.args[1:], result.meta
                result.replace_all_uses_with(node)
                graph.erase_node(result)
                # The backward still takes a state, which it does not read.
                value = state.meta["val"]
                shape = [n.node.hint if isinstance(n, torch.SymInt) else n for n in value.shape]
                state.target, state.args = torch.ops.aten.empty.memory_format, (shape,)
                state.kwargs = {"dtype": value.dtype, "device": device}
                with node.all_input_nodes[0].meta["val"].fake_mode:
                    state.meta["val"] = torch.empty(shape, **state.kwargs)
    module.recompile()


def is_repeatable(node: fx.Node) -> bool:
    """Whether it is one of torch's own operations, and launches the same kernels for the same sizes."""
    value, target = node.meta.get("val"), node.target
    if isinstance(value, Tensor) and not value.is_cuda and (node.users or node.op != "placeholder"):
        return False
    if node.op != "call_function" or target is operator.getitem or isinstance(value, torch.SymInt):
        return not _UNREPEATABLE & {*getattr(target, "tags", ())}
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    return not (_UNREPEATABLE & {*target.tags} or _draws(target, node.args, node.kwargs))


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """With one launch, if they are dense and of one dtype."""
    torch._foreach_copy_(list(targets), list(sources))
