"""What `optimize` does for each part of a model, for `explain`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from . import adapters, generation, loss
from .blocks import family_of, find_blocks
from .forwards import installed


class Part(NamedTuple):
    name: str
    subject: str
    outcome: str
    obstacle: str | None


def parts_of(model: nn.Module) -> Iterator[Part]:
    names = {module: name for name, module in model.named_modules()}
    module: Any
    for module, name in names.items():
        if adapters.is_adapter(module):
            is_half = getattr(module.base_layer, "compute_dtype", None) is torch.float16
            gain = "fused with its layer" + (", under float16 autocast only" if is_half else "")
            yield _part(name, "adapter", gain, "not fused", adapters.obstacle(module))
    for _, block in find_blocks(model):
        yield _block(names[block], block)
    for module, name in names.items():
        if decoder := generation.decoder_of(module):
            yield _generate(f"{name}.generate".lstrip("."), module, decoder)
        if (head := loss.head_of(module)) in names:
            assert head is not None
            if not isinstance(module.loss_function, loss.CausalLoss):
                yield _part(names[head], "loss", "", "as before", "it is not the loss of a causal language model")
            elif not installed(module):  # trl's SFT trainer does so, for a loss of its own
                yield _part(names[head], "loss", "", "as before", "something else has replaced the model's forward")
            elif module.loss_function.was_passed_over:
                yield _part(names[head], "loss", "", "as before", "the model computes it in a way of its own")
            else:
                gain, rest = (
                    "the head and the loss run in chunks",
                    "the logits are computed whole, and scored in chunks",
                )
                yield _part(names[head], "loss", gain, rest, loss.head_obstacle(module))


def _block(name: str, block: nn.Module) -> Part:
    subject, family = f"{type(block).__name__} in training", family_of(block)
    if family is None:
        return _part(name, subject, "", "not compiled", "something else has replaced its forward, or it is new")
    gain = f"compiled, in {family.graphs} graph(s) for all" if family.graphs else "compiled at its first call"
    if family.replays.count:
        gain += f"; {family.replays.count} passes were replayed as CUDA graphs"
    if family.replays.obstacle:
        gain += f"; no CUDA graph, since {family.replays.obstacle}"
    if family.offloader and family.offloader.count:
        gain += f"; {family.offloader.count} inputs waited in the host's memory"
    if family.offloader and family.offloader.has_failed:
        gain += "; inputs now stay on the GPU, since the host has no more pinned memory"
    if family.failure and family.graphs:
        return _part(name, subject, "", f"{gain}, but for new kinds of call", family.failure)
    return _part(name, subject, gain, "not compiled", family.obstacle(block) or family.failure or family.last_obstacle)


def _generate(name: str, model: nn.Module, decoder: generation.Decoder) -> Part:
    gain = "its step is recorded at each call"
    if decoder.tokens:
        gain = f"the last call replayed {decoder.recordings} recorded step(s) for {decoder.tokens} token(s)"
    if decoder.blocks.obstacle:
        gain += f"; blocks are not compiled: {decoder.blocks.obstacle}"
    obstacle = generation.model_obstacle(model, decoder) or decoder.obstacle
    # A model that only trains has met no obstacle.
    return _part(name, "generation", gain, "as before", obstacle)._replace(obstacle=decoder.obstacle)


def _part(name: str, subject: str, gain: str, otherwise: str, obstacle: str | None) -> Part:
    return Part(name, subject, f"{otherwise}: {obstacle}" if obstacle else gain, obstacle)
