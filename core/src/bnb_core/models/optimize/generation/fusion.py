"""Rewrites a block's traced graph with the operators of `ops.decoding`. What it does not recognise stays as it is.

It reads what the block computes, so torch.compile's guards cover all that the result depends on, such as which
adapter is active.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import dropout, linear, scaled_dot_product_attention

from ...._torch.compiler import is_never_changed
from ....formats.projection import Projection
from ....formats.scales import Scales
from ....formats.weight4 import Weight4
from ....ops.checks import FLOATS
from ....ops.decoding import attend, flat_layers, project_4bit
from ....ops.matmul4 import NESTED_BLOCKSIZE

_GEMM = torch.ops.bnb_core.gemm_4bit.default
_GEMM_INT8 = torch.ops.bnb_core.gemm_4bit_int8.default
_PURE = operator.getitem, operator.mul, operator.add, linear, dropout
_SDPA = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"


def fuse(traced: fx.GraphModule) -> None:
    graph = traced.graph
    for node in list(graph.nodes):
        if node.target is scaled_dot_product_attention:
            _fuse_attention(node)
        elif node.target is _GEMM_INT8:
            _make_exact(node)
    siblings = defaultdict(list)
    for node in graph.nodes:
        if node.target is _GEMM and _is_movable(node):
            siblings[_source(node.args[0]), _value(node).dtype].append(node)
    for nodes in siblings.values():
        _join(nodes)
    # The moved calls may read inputs that were declared further down.
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [node for node in graph.nodes if node.op == "placeholder" and node > start]:
        start.prepend(node)
    graph.lint()
    traced.recompile()


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op.startswith("call_") and node.target in targets


def _is_input(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "placeholder" and is_never_changed(node)


def _same_shape(first: Any, second: Any) -> bool:
    """Without asking, which would tie the graph to the sizes at hand."""
    return [*map(str, first)] == [*map(str, second)]


def _erase_unused(node: fx.Node) -> None:
    """It, and then whatever only it used."""
    if node.op != "placeholder" and not node.users:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for each in operands:
            is_pure = each.op == "call_method" and not str(each.target).endswith("_")
            if (is_pure or _is(each, *_PURE)) and each in node.graph.nodes:
                _erase_unused(each)


# Products


def _make_exact(product: fx.Node) -> None:
    """A step has too few rows to gain from rounding to 8 bits."""
    x, packed, shape, quant_type, bias, transposed, *rest = product.args
    scales = Scales(*rest)  # type: ignore[arg-type]
    if not (transposed or product.kwargs) and scales.group == NESTED_BLOCKSIZE:
        product.target = _GEMM
        product.args = (x, packed, shape, rest[1], rest[0], quant_type, bias, *rest[2:5])


def _is_copy(node: Any) -> bool:
    """Whether it has its first operand's values, but for rounding."""
    if _is(node, dropout):
        keeps = not dict(zip(("input", "p", "training"), node.args, strict=False), **node.kwargs).get("training", True)
    else:
        keeps = _is(node, "to", "clone", "contiguous")
    if not keeps:
        return False
    result, given = _value(node), _value(node.args[0])
    return result.dtype in FLOATS and given.dtype in FLOATS and result.device == given.device


def _source(node: Any) -> Any:
    return _source(node.args[0]) if _is_copy(node) and is_never_changed(node) else node


def _is_movable(product: fx.Node) -> bool:
    """Whether it gives the same result at any point after its input is made."""
    x: Any = product.args[0]
    others = [each for each in product.all_input_nodes if each is not x]
    is_steady = is_never_changed(x) and is_never_changed(_source(x))
    return is_steady and not product.kwargs and all(_is_input(n) and isinstance(_value(n), Tensor) for n in others)


def _only_sum(node: fx.Node) -> tuple[fx.Node, Any] | None:
    """The sum that alone uses a value, and its other term."""
    users = [each for each in node.users if each.users or not _is_copy(each)]
    if len(users) != 1 or not is_never_changed(node):
        return None
    if _is_copy(user := users[0]):
        return _only_sum(user)
    if not _is(user, operator.add) or len(user.all_input_nodes) != 2 or not is_never_changed(user):
        return None
    return user, user.args[user.args[0] is node]


def _adapter(term: Any, x: fx.Node) -> tuple[Any, Any, float] | None:
    """A, B and the scaling, if `term` is LoRA's for `x`."""
    term = _source(term)
    if not (_is(term, operator.mul) and isinstance(scaling := term.args[1], int | float) and is_never_changed(term)):
        return None
    term, weights = term.args[0], []
    for _ in range(2):
        if not (_is(term, linear) and not term.kwargs and term.args[2:] in ((), (None,)) and is_never_changed(term)):
            return None
        weights.append(term.args[1])
        term = term.args[0]
    up, down = weights
    is_plain = _is_input(up) and _is_input(down) and _value(up).dtype is _value(down).dtype
    return (down, up, scaling) if is_plain and _value(up).dtype in FLOATS and _source(term) is x else None


def _grow(product: fx.Node, first: fx.Node) -> tuple[Projection, fx.Node]:
    """All that can be computed with it before `first`, and the node that has the result."""
    x, packed, shape, absmax, blocksize, quant_type, bias, *nested = [*product.args, *[None] * 4][:10]
    layer = Projection(Weight4(packed, Scales(blocksize, absmax, *nested), shape, quant_type), bias)  # type: ignore[arg-type]
    last, result = product, _value(product)
    found = _only_sum(last)
    if found and (adapter := _adapter(found[1], _source(x))) and _value(adapter[1]).shape[0] == result.shape[-1]:
        layer, last = layer._replace(down=adapter[0], up=adapter[1], scaling=adapter[2]), found[0]
    if (found := _only_sum(last)) and found[1] < first and is_never_changed(found[1]):
        values = _value(found[0]), _value(found[1])
        if all(each.dtype is result.dtype and _same_shape(each.shape, result.shape) for each in values):
            layer, last = layer._replace(residual=found[1]), found[0]
    return layer, last


def _join(products: list[fx.Node]) -> None:
    first, graph = products[0], products[0].graph
    layers, lasts = zip(*(_grow(each, first) for each in products), strict=True)
    with graph.inserting_before(first):
        joined = graph.call_function(project_4bit, (first.args[0], *flat_layers(layers)))
        for at, last in enumerate(lasts):
            item = graph.call_function(operator.getitem, (joined, at))
            result = graph.call_method("to", (item, _value(last).dtype))
            item.meta["example_value"], result.meta["example_value"] = _value(products[at]), _value(last)
            last.replace_all_uses_with(result)
    for node in dict.fromkeys([*lasts, *products]):
        _erase_unused(node)


# Attention


def _stored(node: Any) -> fx.Node | None:
    """The store into the cache that gives these keys or values, whose heads may have been repeated since."""
    if _is(node, "reshape") and _is(wide := node.args[0], "expand") and _is(new := wide.args[0], operator.getitem):
        whole, (batch, heads, times, *rest) = slice(None), _value(wide).shape
        if new.args[1] != (whole, whole, None, whole, whole):
            return None
        node = new.args[0] if _same_shape(_value(node).shape, (batch, heads * times, *rest)) else None
    return node if _is(node, "index_copy_") and node.args[0].op == "placeholder" and node.args[1] == 2 else None


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if _is(user, "reshape", "expand", operator.getitem):
            yield from _readers(user)
        elif not _is(user, "size"):
            yield user


def _fuse_attention(node: fx.Node) -> None:
    call: dict[str, Any] = dict(zip(_SDPA, node.args, strict=False), **node.kwargs)
    key, value, mask = _stored(call["key"]), _stored(call["value"]), _value(call.get("attn_mask"))
    if key is None or value is None or mask is None or call.get("dropout_p") or call.get("is_causal"):
        return
    query, scale = _value(call["query"]), call.get("scale")
    if not all(set(_readers(each)) == {node} for each in (key, value)) or key.args[2] is not value.args[2]:
        return
    if not all(set(_readers(each.args[0])) == {each} and is_never_changed(each.args[3]) for each in (key, value)):  # type: ignore[arg-type]
        return
    if mask.dtype is not torch.bool or not _same_shape(mask.shape[1:], (1, 1, _value(key).shape[2])):
        return
    if any(_value(each).dtype is not query.dtype for each in (key, value, node)) or isinstance(scale, fx.Node):
        return
    graph, scale = node.graph, query.shape[3] ** -0.5 if scale is None else scale
    operands = call["query"], key.args[3], value.args[3], key.args[0], value.args[0], key.args[2], call["attn_mask"]
    with graph.inserting_before(node):
        fused = graph.call_function(attend, (*operands, float(scale)))
    fused.meta["example_value"] = _value(node)
    node.replace_all_uses_with(fused)
    graph.erase_node(node)
    for store in key, value:
        store.replace_all_uses_with(store.args[0])  # type: ignore[arg-type]
        graph.erase_node(store)
