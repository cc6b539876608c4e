"""Finds the linear layers and the experts of a model that can be replaced without changing what it computes."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ..nn import Int8Params, Params4bit
from .direct_reads import read_directly
from .offloading import has_own_forward

# What output heads are called, in models that do not say which layer it is.
_HEAD_NAMES = ("lm_head", "head", "classifier", "score")


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2 and its relatives in transformers keep their weights as (in_features, out_features)."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def dense_weight(layer: nn.Module) -> Tensor:
    """The weight of a layer from `find_layers`, as (out_features, in_features)."""
    weight = layer.get_parameter("weight").detach()
    return weight.t() if is_transposed_linear(layer) else weight


def _is_plain(module: nn.Module) -> bool:
    """Whether a module is known to compute x·Wᵀ + b and to hold nothing else."""
    parameters = dict(module.named_parameters())
    return (
        (type(module) is nn.Linear or is_transposed_linear(module))
        and not has_own_forward(module)
        and type(parameters.get("weight")) is nn.Parameter
        and parameters.keys() <= {"weight", "bias"}
        and (module.bias is None or "bias" in parameters)
        and not [*module.buffers(), *module.children()]
    )


def expert_projections(module: nn.Module) -> tuple[str, str]:
    """The names of the two stacks of weights in one of transformers' fused expert modules."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def dense_stack(experts: nn.Module, name: str) -> Tensor:
    """A stack of weights of a module from `find_experts`, as (experts, out_features, in_features)."""
    stack = experts.get_parameter(name).detach()
    return stack.mT if experts.is_transposed else stack


def as_rows(module: nn.Module, weight: Tensor) -> Tensor:
    """A weight of a linear layer or of fused experts, with a row for each output."""
    return weight.mT if is_transposed_linear(module) or getattr(module, "is_transposed", False) else weight


def dense_weights(module: nn.Module) -> dict[str, Tensor]:
    """The weights of a module from `find_layers` or `find_experts` by name, `as_rows`."""
    names = ("weight",) if "weight" in module._parameters else expert_projections(module)
    return {name: as_rows(module, module.get_parameter(name).detach()) for name in names}


def _holds_stacks(module: nn.Module) -> bool:
    stacks = [module._parameters.get(name) for name in expert_projections(module)]
    return all(type(stack) is nn.Parameter and stack.ndim == 3 for stack in stacks)


def _is_replaceable(module: nn.Module) -> bool:
    """transformers gives these attributes to the modules whose `forward` it lets other implementations replace."""
    return (
        all(hasattr(module, name) for name in ("_apply_gate", "has_gate", "is_transposed"))
        and not getattr(module, "_is_expert_parallel", False)
        and not has_own_forward(module)
    )


def find_experts(model: nn.Module, skip: list[str]) -> list[list[str]]:
    """For each module of fused experts to quantize, all its names."""
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if _holds_stacks(module):
            names[module].append(name)
    wanted = {each: group for each, group in names.items() if not any(matches(n, p) for n in group for p in skip)}
    if unknown := [group[0] for module, group in wanted.items() if not _is_replaceable(module)]:
        warnings.warn(
            f"Fused experts, such as {unknown[0]!r}, stay unquantized: they are wrapped, expert-parallel, or from a "
            "transformers too old to describe their gating. Upgrade it, or name them in skip to silence this.",
            stacklevel=3,
        )
    return [group for module, group in wanted.items() if _is_replaceable(module)]


def generic_name(name: str) -> str:
    """A dotted name with `*` for each number."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def matches(name: str, pattern: str) -> bool:
    """Whether a glob fits any run of a dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def kept_by_model(model: nn.Module, quantize_head: bool, bits: int = 4) -> Iterator[nn.Module]:
    """The modules that a model needs, or is better off with, in floating point."""
    for name, module in model.named_modules():
        yield from read_directly(name, module, bits)
        # transformers lists the layers that overflow, or whose weight's dtype the model reads.
        if patterns := getattr(type(module), "_keep_in_fp32_modules", None):
            yield from (inner for path, inner in module.named_modules() if any(matches(path, p) for p in patterns))
        if not quantize_head:
            if name.rpartition(".")[2] in _HEAD_NAMES:
                yield module
            if hasattr(type(module), "get_output_embeddings"):
                yield getattr(module, "get_output_embeddings")()  # noqa: B009


def find_layers(model: nn.Module, skip: list[str], quantize_head: bool, bits: int = 4) -> list[list[str]]:
    """For each weight to quantize, the names of all the layers that hold it."""
    modules = list(model.named_modules(remove_duplicate=False))
    if unused := [pattern for pattern in skip if not any(matches(name, pattern) for name, _ in modules)]:
        warnings.warn(f"No module matches {unused} in skip; see model.named_modules() for the names", stacklevel=3)
    kept = set(kept_by_model(model, quantize_head, bits))
    kept.update(module for name, module in modules if any(matches(name, pattern) for pattern in skip))

    holders: dict[tuple[int, bool], list[str]] = defaultdict(list)
    needed_dense: set[int] = set()
    unknown = []
    for name, module in modules:
        if module not in kept and _is_plain(module):
            holders[id(module.weight), is_transposed_linear(module)].append(name)
            continue
        needed_dense.update(map(id, module.parameters(recurse=False)))
        if isinstance(module, nn.Linear) and module not in kept and not _is_ours(module):
            unknown.append(name)
    if unknown:
        warnings.warn(
            f"{len(unknown)} linear layers, such as {unknown[0]!r}, stay unquantized: they are subclassed, wrapped or "
            "parametrized, so replacing them could change what they compute. Name them in skip to silence this.",
            stacklevel=3,
        )
    return [names for (weight, _), names in holders.items() if weight not in needed_dense]


def check_no_adapters(model: nn.Module, layers: list[list[str]]) -> None:
    """Refuse results of `find_layers` that are parts of peft's adapters."""
    adapters = tuple(
        f"{name}.{part}."
        for name, module in model.named_modules()
        for part in getattr(type(module), "adapter_layer_names", ())
    )
    if found := [names[0] for names in layers if names[0].startswith(adapters)]:
        raise ValueError(
            f"{found[0]} is part of an adapter, so nothing was changed. Merge the adapter first, or quantize the base "
            "model and then load the adapter"
        )


def _is_ours(layer: nn.Linear) -> bool:
    return isinstance(layer.weight, Params4bit | Int8Params)
