"""Saves the state of a sharded parameter in a form that does not depend on the number of shards.

A process keeps plain tensors for its own shard, so its blocks start where the shard does. Shards are cut between
rows, though, so a run of gcd(row length, block size) elements lies within one block however they are cut. The saved
`absmax` has a scale for each run, in the shape (..., rows, runs in a row), and is sharded like the parameter.
Loading encodes a block again only if its runs come with different scales.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch.sharding import is_sharded, join_like, last_split_dim, local, shard_like
from ..backends.reference.optim import EncodedState
from ..formats.optimizer_step import STATE_BLOCKSIZE, Rule
from .checkpoint import conform, describe


def _run_length(param: Tensor) -> int:
    return math.gcd(math.prod(param.shape[last_split_dim(param) + 1 :]), STATE_BLOCKSIZE)


def _runs_shape(shape: torch.Size, split_dim: int, run: int) -> tuple[int, ...]:
    return *shape[: split_dim + 1], math.prod(shape[split_dim + 1 :]) // run


def _spread(scales: Tensor, halves: tuple[int, ...], repeats: int, shape: tuple[int, ...]) -> Tensor:
    """Repeat each scale, and drop those beyond the end of a short last block."""
    flat = scales.flatten(len(halves))
    flat = flat.repeat_interleave(repeats, dim=-1) if repeats > 1 else flat
    return flat[..., : math.prod(shape)].reshape(*halves, *shape).contiguous()


def joined_state(state: Mapping[str, Any], rule: Rule, param: Tensor) -> dict[str, Any]:
    """The state of this process's shard, as its part of `DTensor`s."""
    state, run, dim = dict(state), _run_length(param), last_split_dim(param)
    for key, (halves, _) in rule.state_layout((), eight_bit=False).items():
        state[key] = join_like(state[key], param, (*halves, *param.shape), len(halves))
        if (name := key.replace("state", "absmax")) in state:
            scales = _spread(state[name], halves, STATE_BLOCKSIZE // run, _runs_shape(local(param).shape, dim, run))
            state[name] = join_like(scales, param, (*halves, *_runs_shape(param.shape, dim, run)), len(halves))
    return state


def has_runs(state: Mapping[str, Any], rule: Rule) -> bool:
    """Whether the scales are in the form that `joined_state` gives them."""
    scales = state.get("absmax1")
    return isinstance(scales, Tensor) and scales.dim() > len(rule.state_layout((), True)["absmax1"][0])


def _saved_run(name: str, scales: object, halves: tuple[int, ...], shape: torch.Size) -> int:
    if isinstance(scales, Tensor) and scales.dtype is torch.float32:
        dim = scales.dim() - len(halves) - 2
        run = math.gcd(math.prod(shape[dim + 1 :]), STATE_BLOCKSIZE)
        if dim >= 0 and scales.shape == (*halves, *_runs_shape(shape, dim, run)):
            return run
    raise ValueError(
        f"its {name} is {describe(scales)}, which are not the scales of a sharded parameter of shape {tuple(shape)}; "
        "load it into an optimizer for the model that it was saved with"
    )


def _local_scales(scales: Tensor, halves: tuple[int, ...], run: int, param: Tensor) -> tuple[Tensor, int]:
    """The scales of this process's shard, and how many elements each serves."""
    finer = math.gcd(run, _run_length(param))
    shape = _runs_shape(param.shape, last_split_dim(param), finer)
    if scales.shape != (*halves, *shape):
        scales = _spread(scales.full_tensor() if is_sharded(scales) else scales, halves, run // finer, shape)  # type: ignore[attr-defined]
    return shard_like(scales, param, len(halves)), finer


def _into_blocks(codes: Tensor, scales: Tensor, run: int, book: Tensor) -> tuple[Tensor, Tensor]:
    """Flat codes with a scale for each run, as codes with a scale for each block."""
    per_block = STATE_BLOCKSIZE // run
    blocks = torch.cat([scales, scales[-1:].repeat(-len(scales) % per_block)]).view(-1, per_block)
    absmax = blocks[:, 0].clone()
    mixed = (blocks != blocks[:, :1]).any(dim=1)
    if not mixed.any():
        return codes, absmax
    encoded = EncodedState(torch.empty_like(codes), torch.empty_like(absmax), book)
    encoded.store(book[codes.int()] * scales.repeat_interleave(run))
    changed = mixed.repeat_interleave(STATE_BLOCKSIZE)[: len(codes)]
    return torch.where(changed, encoded.codes, codes), torch.where(mixed, encoded.absmax, absmax)


def local_state(saved: Mapping[str, Any], rule: Rule, param: Tensor) -> dict[str, Any]:
    """The state of this process's shard, from a whole or a sharded one. Raises `ValueError` if it is not `param`'s."""
    layout = rule.state_layout((), eight_bit=False)
    state, runs = dict(saved), {}
    if has_runs(saved, rule):
        for key, (halves, _) in layout.items():
            name = key.replace("state", "absmax")
            runs[name] = _saved_run(name, saved.get(name), halves, param.shape)
            # All else is checked as for a whole parameter, so this stands in for the scales of one.
            state[name] = torch.empty(rule.state_layout(param.shape, True)[name][0], dtype=torch.float32, device="meta")
    state = conform(state, rule, param.shape) | {name: saved[name] for name in runs}
    for number, (key, (halves, _)) in enumerate(layout.items(), start=1):
        state[key] = codes = shard_like(state[key], param, len(halves))
        if (name := f"absmax{number}") in state:
            scales, run = _local_scales(state[name], halves, runs.get(name, STATE_BLOCKSIZE), param)
            book, count = state[f"qmap{number}"].to(codes.device), math.prod(halves)
            rows = [tensor.reshape(count, tensor.numel() // count).to(codes.device) for tensor in (codes, scales)]
            parts = [_into_blocks(half, its_scales, run, book) for half, its_scales in zip(*rows, strict=True)]
            new_codes, absmax = (torch.stack(column) for column in zip(*parts, strict=True))
            state[key], state[name] = new_codes.view(codes.shape), absmax if halves else absmax[0]
    return state
