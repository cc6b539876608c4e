"""Has an element-wise kernel between products write its results over its operands.

Inductor does that itself only for an operand that one result reads. A gated MLP's backward makes three wide results of
the same three operands, and those six tensors would be the peak of a step's memory.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.lowering import register_lowering, view
from torch._inductor.pattern_matcher import stable_topological_sort

aten = torch.ops.aten
_VIEWS = aten.view.default, aten.reshape.default, aten._unsafe_view.default
_TO_PRODUCTS = *_VIEWS, aten.permute.default

_library = torch.library.Library("bnb_core", "FRAGMENT")
_library.define("stored_over(Tensor[] values, Tensor[] spent) -> Tensor[]")
_library.impl("stored_over", lambda values, spent: [v.detach().clone() for v in values], "CompositeExplicitAutograd")
_library.impl("stored_over", torch.library.fallthrough_kernel, "Autograd")
_stored_over = torch.ops.bnb_core.stored_over.default


@register_lowering(_stored_over, type_promotion_kind=None)
def _lower(values: list[Any], spent: list[Any]) -> list[Any]:
    """The scheduler joins these copies with the kernel, where that is safe, and then drops their sources."""
    for value in values:
        value.realize()
    targets = [view(target, value.get_size()) for value, target in zip(values, spent, strict=True)]
    for value, target in zip(values, targets, strict=True):
        ir.MutationLayoutSHOULDREMOVE.realize_into(value, target.data)
    return targets


def overwrite_operands(graph: fx.Graph) -> None:
    """For a graph of operators that Inductor is about to compile."""
    seen: set[fx.Node] = set()
    for node in [each for each in graph.nodes if _is_our_result(each)]:
        if node not in seen:
            seen |= (region := _region_of(node))
            _overwrite(graph, [each for each in graph.nodes if each in region])


def _is_ours(node: Any) -> bool:
    return getattr(node.target, "namespace", None) == "bnb_core"


def _is_our_result(node: fx.Node) -> bool:
    """Our operators return new tensors."""
    maker = node.args[0] if node.target is operator.getitem else node
    return _is_ours(maker) and isinstance(node.meta.get("val"), Tensor)


def _is_elementwise(node: fx.Node) -> bool:
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    is_pointwise = is_cast or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and isinstance(node.meta.get("val"), Tensor)


def _region_of(first: fx.Node) -> set[fx.Node]:
    """All the tensors that element-wise operations join it to."""
    region, pending = set(), [first]
    while pending:
        if (node := pending.pop()) not in region and isinstance(node.meta.get("val"), Tensor):
            region.add(node)
            pending += filter(_is_inner, node.users)
            pending += node.all_input_nodes if _is_inner(node) else ()
    return region


def _is_inner(node: fx.Node) -> bool:
    return _is_elementwise(node) or node.target in _VIEWS


def _base(node: Any) -> Any:
    return _base(node.args[0]) if node.target in _VIEWS else node


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if user.target in _TO_PRODUCTS else [user]


def _form(node: fx.Node) -> tuple[Any, ...]:
    value = node.meta["val"]
    return value.dtype, value.device, str(value.numel()), value.is_contiguous()


def _overwrite(graph: fx.Graph, region: list[fx.Node]) -> None:
    inner = set(filter(_is_inner, region))
    leaving = {_base(node) for node in region if not node.users.keys() <= inner}
    results = [node for node in region if node in leaving and node in inner]
    spent = [node for node in region if node not in leaving and _is_our_result(node)]
    # Only what products read must be stored anyway.
    readers = {each for node in results for each in _readers(node)}
    if len(results) < 2 or not all(_is_ours(each) or each.target is aten.mm.default for each in readers):
        return
    later = set(readers)
    for node in graph.nodes:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    forms = {_form(node) for node in results + spent}
    if len(spent) < len(results) or len(forms) > 1 or not forms.pop()[-1] or not later.isdisjoint(region):
        return

    def call(target: Any, value: Any, *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta["val"] = value
        return node

    users = [list(node.users) for node in results]
    with graph.inserting_before(graph.output_node()):
        values = [node.meta["val"] for node in results]
        stored = call(_stored_over, values, results, spent[: len(results)])
        for at, node in enumerate(results):
            item = call(operator.getitem, values[at], stored, at)
            for user in users[at]:
                user.replace_input_with(node, item)
    stable_topological_sort(graph)
