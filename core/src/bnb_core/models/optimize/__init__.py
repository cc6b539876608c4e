"""`optimize`: makes a quantized model train and generate in less time.

Each part gives some modules of the instance another forward, which hands a call that it cannot serve to the original.
They know peft, transformers and diffusers by their attributes, and import none of them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling

from ..._torch.compiler import compiler_named
from ..._torch.versions import COMPILES_LAYERS
from ...nn import Linear4bit
from ...nn.quantized_module import QuantizedModule
from . import adapters, generation, hub_kernels, loss
from .blocks import Family, family_of, find_blocks
from .checkpointing import adopt_checkpoint
from .forwards import install, replacement, without_gradients
from .offload import Offloader

M = TypeVar("M", bound=nn.Module)


def optimize(
    model: M, *, int8: bool = False, compiler: str | None = "inductor", cuda_graphs: bool = True, offload: bool = True
) -> M:
    """Make training and `generate` faster, and return the model. Its results, parameters and keys stay what they were.

    LoRA adapters are fused with their 4-bit layers, repeated blocks are compiled at their first call, and a causal
    language model's loss takes the logits in chunks. `explain` says which parts run as before, and why.
    `compiler` is a backend of torch.compile, or None to compile nothing. `cuda_graphs` replays the blocks of short
    steps, which sets one block's working memory aside. `offload` keeps the large inputs of checkpointed blocks in the
    host's memory until the backward.
    `int8` lets 4-bit layers round large products to 8 bits, with or without gradients. That is faster still, and
    changes each product by about 1%.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a model, but it was given a {type(model).__name__}")
    if not any(isinstance(each, QuantizedModule) for each in model.modules()):
        raise ValueError(
            f"This {type(model).__name__} has no quantized layer; call bnb_core.quantize first, or load it with a "
            "quantization_config"
        )
    compile_graph = None if compiler is None else compiler_named(compiler)
    module: Any
    if COMPILES_LAYERS:
        for module in model.modules():
            hub_kernels.turn_off(module)
    families: dict[type, Family] = {}
    for owner, block in find_blocks(model):
        if not family_of(block):
            if type(block) not in families:
                families[type(block)] = Family(compiler, cuda_graphs, Offloader(block) if offload else None)
            install(block, families[type(block)].forward)
        install(owner, _model_forward(type(owner).forward))
    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.int8 = bool(int8)
        adapters.fuse(module)
        adopt_checkpoint(module)
        if generation.can_generate(module):
            install(module, _model_forward(type(module).forward))
            generation.speed_up(module, compiler, cuda_graphs)
        if (head := loss.head_of(module)) is not None:
            if loss.is_causal_loss(module.loss_function):
                module.loss_function = loss.CausalLoss(module.loss_function, compile_graph if COMPILES_LAYERS else None)
            if isinstance(module.loss_function, loss.CausalLoss):
                install(module, _model_forward(type(module).forward))
                if type(head) is nn.Linear:
                    install(head, loss.head_forward)
    return model


@functools.cache
def _model_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a module that has blocks or a loss. peft calls a model's `forward` directly, so a hook would not run."""

    @replacement
    @functools.wraps(original)  # trainers and `generate` read the signature
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or is_compiling():
            return without_gradients(model, args, kwargs)
        _adopt_checkpoints(model)
        if kwargs.get("labels") is None or not isinstance(vars(model).get("_loss_function"), loss.CausalLoss):
            return type(model).forward(model, *args, **kwargs)
        # By default transformers fills a cache even in training, which would keep the blocks from being compiled.
        # With `position_ids`, the cache decides whether sequences count as packed.
        unasked = all(kwargs.get(name) is None for name in ("use_cache", "past_key_values", "cache", "position_ids"))
        if unasked and len(args) <= 1 and _fills_idle_cache(model.config):
            kwargs["use_cache"] = False
        model.loss_function.was_passed_over = True
        token = loss.to_defer.set(None if loss.head_obstacle(model) else model.get_output_embeddings())
        try:
            return type(model).forward(model, *args, **kwargs)
        finally:
            loss.to_defer.reset(token)

    return forward


def _fills_idle_cache(config: Any) -> bool:
    """A model with a vision tower leaves that to the config of its text model."""
    configs = config, getattr(config, "text_config", None)
    # In transformers 4, layers that share keys and values find them in the cache.
    is_read = any(getattr(each, "num_kv_shared_layers", 0) for each in configs)
    return not is_read and any(getattr(each, "use_cache", False) for each in configs)


def _adopt_checkpoints(owner: nn.Module) -> None:
    adopt_checkpoint(owner)
    for child in owner.children():
        if isinstance(child, nn.ModuleList):
            for block in child:
                adopt_checkpoint(block)
