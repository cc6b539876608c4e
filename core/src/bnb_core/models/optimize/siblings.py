"""Joins the fused layers of a traced graph that read the same tensor, such as q, k and v."""

from collections import defaultdict

from torch import fx

from ..._torch.compiler import is_never_changed
from ...ops.lora import lora_linear4


def join_siblings(traced: fx.GraphModule) -> None:
    for module in traced.modules():  # a checkpointed region is a graph of its own
        if isinstance(module, fx.GraphModule):
            _join(module.graph)
            module.recompile()


def _join(graph: fx.Graph) -> None:
    families = defaultdict(list)
    for node in graph.nodes:
        if node.target is lora_linear4 and _can_move(node):
            families[node.args[:2]].append(node)
    for first, *others in families.values():
        for node in others:
            for item in list(node.users):
                item.args = first, len(first.args[2])
            first.update_arg(2, [*first.args[2], *node.args[2]])
            first.meta["example_value"] = [*first.meta["example_value"], *node.meta["example_value"]]
            graph.erase_node(node)
    # The moved calls may read inputs that were declared further down.
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [node for node in graph.nodes if node.op == "placeholder" and node > start]:
        start.prepend(node)


def _can_move(node: fx.Node) -> bool:
    """Whether it gives the same result at any point after its input is made."""
    x, _, _, dropped = node.args
    assert isinstance(x, fx.Node)
    operands = [each for each in node.all_input_nodes if each is not x]
    return dropped is None and is_never_changed(x) and all(each.op == "placeholder" for each in operands)
