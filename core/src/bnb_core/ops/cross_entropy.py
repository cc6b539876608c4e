"""Cross entropy, a few rows at a time, so that the whole logits never exist in float32, or with a head at all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.autocast import without_autocast
from .._torch.deferred import Deferred, Step, apply_steps, slope_of
from ..formats.sizes import ceil_div

# A chunk has this many logits, which is about what a block's backward holds anyway. A long batch has longer chunks,
# since each one reads the whole head.
CHUNK_LOGITS, MOST_CHUNKS = 1 << 26, 8
# A GEMM works on whole tiles of about this many rows.
_TILE_ROWS = 128
# Gradients are computed before the loss scaler's factor is known. This keeps small probabilities normal in float16.
_GAIN = 64.0

Scorer = Callable[[Tensor, Tensor, Sequence[Step], int], Tensor]


def score(logits: Tensor, labels: Tensor, steps: Sequence[Step], ignored: int) -> Tensor:
    """Each row's loss after `steps`. `logits` become `_GAIN` times its gradient. It is written to be compiled."""
    slope: Tensor | float
    values, slope = logits, _GAIN
    for step in steps:
        values = apply_steps(values, [step])
        slope = slope * slope_of(step, values)
    values = values.float()
    counts = (labels != ignored)[:, None]
    targets = torch.where(counts, labels[:, None], 0)
    normalizer = values.logsumexp(1, keepdim=True)
    is_target = torch.arange(values.shape[1], device=values.device) == targets
    losses = torch.where(counts, normalizer - values.gather(1, targets), 0)[:, 0]
    logits.copy_(torch.where(counts, ((values - normalizer).exp() - is_target.float()) * slope, 0))
    return losses


def summed_cross_entropy(logits: Tensor, labels: Tensor, ignored: int, scorer: Scorer = score) -> Tensor:
    """The float32 sum over all positions. `Deferred` logits stay deferred. `scorer` is `score`, perhaps compiled."""
    if labels.numel() * logits.shape[-1] != logits.numel():
        raise ValueError(
            f"Logits of shape {tuple(logits.shape)} need a label for each position, but the labels have shape "
            f"{tuple(labels.shape)}"
        )
    labels = labels.reshape(-1).to(logits.device)
    source, head, steps = logits, None, ()
    if isinstance(logits, Deferred) and logits.is_its_recipe():
        source, head, steps = logits.operands[0], logits.operands[1:], logits.steps  # type: ignore[assignment]
    rows = source.reshape(len(labels), source.shape[-1])
    size = max(CHUNK_LOGITS // logits.shape[-1], ceil_div(len(labels), MOST_CHUNKS), 1)
    if size > _TILE_ROWS:
        size = _TILE_ROWS * round(size / _TILE_ROWS)
    with without_autocast(rows):
        if torch.is_grad_enabled() and rows.requires_grad:
            total: Tensor = _Chunked.apply(rows, labels, ignored, size, head, steps, scorer)  # type: ignore[no-untyped-call]
            return total
        losses = [
            F.cross_entropy(each.float(), targets, ignore_index=ignored, reduction="sum")
            for each, targets in zip(logits.reshape(-1, logits.shape[-1]).split(size), labels.split(size), strict=True)
        ]
    return torch.stack(losses).sum()


class _Chunked(torch.autograd.Function):
    """Computes each chunk's gradient while its logits are there."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        labels: Tensor,
        ignored: int,
        size: int,
        head: Any,
        steps: Sequence[Step],
        scorer: Scorer,
    ) -> Tensor:
        gradient, losses = rows.new_empty(rows.shape), []
        chunks = zip(rows.detach().split(size), labels.split(size), gradient.split(size), strict=True)
        for chunk, targets, out in chunks:
            logits = chunk.clone() if head is None else F.linear(chunk, *head)
            losses.append(scorer(logits, targets, steps, ignored))
            if head is None:
                out.copy_(logits)
            else:
                torch.mm(logits, head[0], out=out)
            del logits
        ctx.save_for_backward(gradient, labels != ignored)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The loss of an optimized model has no second derivative; for create_graph=True, leave out "
                "bnb_core.optimize"
            )
        gradient, counts = ctx.saved_tensors
        # A mean over no labels makes `grad` infinite. The product is in float32: a loss scaler overflows float16.
        factors = torch.where(counts, grad / _GAIN, 0)[:, None]
        return torch.mul(gradient, factors, out=torch.empty_like(gradient)), *[None] * 6
