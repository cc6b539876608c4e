"""An optimizer step on a CPU, one kernel call for each parameter."""

import functools
import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from ...formats.optimizer_step import BOOK_KEYS, Addresses, Batch, Settings
from ...formats.sizes import ceil_div
from ...plugins.cpu.table import CONSTANTS, ENUMS, STEP
from ..reference.optim import Step, clips_from, step_numbers
from ..reference.optim_rules import ademamix_schedule, bias_corrections
from ..reference.stochastic import noise_key
from .kernels import DTYPES, Kernels, address

_STATE_KEYS = "state1", "absmax1", "state2", "absmax2"


def _step_struct(s: Settings, t: int) -> bytes:
    """The numbers of step `t`."""
    alpha, beta3 = ademamix_schedule(s, t) if s.rule.name == "Ademamix" else (0.0, 0.0)
    correction1, correction2 = bias_corrections(s, t) if s.rule.states > 1 else (1.0, 1.0)
    root = math.sqrt(correction2)
    gain1 = 1 - (s.dampening if s.rule.name == "Momentum" else s.beta1)
    return STEP.pack(
        rule=ENUMS["RULE"].index(s.rule.name),
        betas=array("f", [s.beta1, s.beta2, beta3]).tobytes(),
        gains=array("f", [gain1, 1 - s.beta2, 1 - beta3]).tobytes(),
        mean_factor=root / correction1,
        slow_factor=root * alpha,
        eps=root * s.eps,
        gradient_scale=s.gradient_scale,
        coupled_decay=s.coupled_decay,
        kept=1 - float(s.lr) * s.decoupled_decay,
        is_first=t <= 1,
        nesterov=bool(s.nesterov),
        skip_zeros=bool(s.skip_zeros),
        rounds_at_random=s.rounding_seed is not None,
    )


class CpuStep(Step):
    """A parameter or gradient that is not contiguous is copied for its call."""

    def __init__(self, kernels: Kernels, batch: Batch) -> None:
        self._kernels = kernels
        self._count = sum(param.numel() for param in batch.params)
        self._call = kernels.caller(
            "optimizer_step", "step", "param", "grad", "dtype", "count", *_STATE_KEYS, "codebook1", "codebook2",
            "step_size", "noise_key", "squares",
        )  # fmt: skip

    @torch.no_grad()
    def __call__(self, settings: Settings, batch: Batch, addresses: Addresses) -> None:
        steps, lr, seed = step_numbers(batch), float(settings.lr), settings.rounding_seed
        struct, nothing = functools.cache(_step_struct), [0] * len(steps)
        books = [addresses.get(key, nothing) for key in BOOK_KEYS]
        prepared = {book: self._prepared(book, batch.params[0]) for book in {*books[0], *books[1]}}
        columns: list[Sequence[int]] = [addresses.get(key, nothing) for key in _STATE_KEYS]
        columns += [[address(prepared[book]) for book in each] for each in books]
        states = list(zip(*columns, strict=True))

        def run(settings: Settings, item: int, step_size: float, squares: Tensor | None) -> None:
            param, step = batch.params[item], steps[item]
            dense, grad = param.contiguous(), batch.grads[item].contiguous()
            key = 0 if seed is None else noise_key(seed, batch.noise_id(item), step)
            tensors = dense.data_ptr(), grad.data_ptr(), DTYPES[dense.dtype], dense.numel(), *states[item]
            self._call(struct(settings, step), *tensors, step_size, key, address(squares))
            if dense is not param and squares is None:
                param.copy_(dense)

        def squared_norms(item: int) -> Tensor:
            param = batch.params[item]
            squares = param.new_empty((ceil_div(param.numel(), CONSTANTS["STEP_TASK"]), 2), dtype=torch.float32)
            run(settings.for_norm, item, 0.0, squares)
            return squares.sum(0)

        clips = [1.0] * len(steps)
        if settings.max_unorm > 0:
            clips = clips_from(settings, batch, torch.stack(list(map(squared_norms, range(len(steps)))))).tolist()
        for item, clip in enumerate(clips):
            run(settings, item, lr * clip, None)

    def _prepared(self, codebook: int, like: Tensor) -> Tensor | None:
        """The search tables of the codebook at an address. They are made at every step, since it may have changed."""
        if not codebook:
            return None
        tables = like.new_empty(CONSTANTS["PREPARED_CODEBOOK_BYTES"], dtype=torch.uint8)
        self._kernels.run("prepare_codebook", codebook=codebook, uses=self._count, prepared=tables)
        return tables
