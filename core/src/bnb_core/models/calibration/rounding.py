"""Chooses a weight's scales and codes so that its results change least on the inputs that it has seen.

The loss of a row with errors e is e·H·eᵀ, where H holds the inputs' second moments. Scales come first, from H's
diagonal, and are nested at once, so that the codes are chosen for the scales that will be stored. Columns are then
rounded by falling energy, each making up for the errors of those before it, as in GPTQ. Last, coordinate descent
rounds each column again, given all the others.
"""

import torch
from torch import Tensor

from ...backends.reference.blocks import normalize, strips
from ...formats.codebooks import shared_book
from ...formats.four_bit_types import FOUR_BIT_TYPES
from ...functional.blockwise import nest
from ...functional.quant_state import QuantState
from ...ops.matmul4 import NESTED_BLOCKSIZE
from ..methods import Format
from .moments import Moments

_DESCENTS = 2
# Columns whose errors reach the others in one matrix product.
_PANEL = 64
# Experts are rounded together, as far as their matrices and weights have this many elements.
_ELEMENTS_AT_ONCE = 1 << 27
_HALF_BINS = 255


def choose_scales(weight: Tensor, dtype: torch.dtype, moments: Moments, form: Format) -> QuantState:
    """The state for a finite matrix, or stack of them, that will be decoded to `dtype`."""
    codebook = shared_book(form.quant_type, weight.device)
    scales = _scales(_as_stack(weight), moments.energies(), codebook.sort().values, form)
    state = QuantState(scales, weight.shape, codebook, form.blocksize, form.quant_type, dtype)
    if form.compress_statistics:
        nest(state, NESTED_BLOCKSIZE)
    return state


def choose_codes(weight: Tensor, state: QuantState, moments: Moments, storage: torch.dtype) -> Tensor:
    """The packed data that goes with `state`."""
    stack, (_, quant_type), signed = _as_stack(weight), state.four_bit_layout(), state.scales()
    count, n, k = stack.shape
    levels, code_of_rank = shared_book(quant_type, weight.device).sort(stable=True)
    scales, blocksize = signed.plain(), signed.blocksize
    codes = stack.new_zeros(stack.numel() + stack.numel() % 2, dtype=torch.uint8)
    step = max(_ELEMENTS_AT_ONCE // (k * (k + n)), 1)
    for first in range(0, count, step):
        some, start = stack[first : first + step].float(), first * n * k
        block, skipped = divmod(start, blocksize)
        each = scales[block : (start + some.numel()) // blocksize + 1].repeat_interleave(blocksize)
        each = each[skipped : skipped + some.numel()].view(some.shape)
        ranks = _ranks(some, each, moments.matrices(first, first + len(some)), levels)
        codes[start : start + some.numel()] = code_of_rank.byte()[ranks].flatten()
    return codes[1::2].add(codes[::2], alpha=16).view(storage).unsqueeze(1)


def _as_stack(weight: Tensor) -> Tensor:
    return weight.reshape(-1, *weight.shape[-2:]).contiguous()


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    return levels[torch.bucketize(values, (levels[1:] + levels[:-1]) / 2)]


def _scales(stack: Tensor, energies: Tensor, levels: Tensor, form: Format) -> Tensor:
    """The search for scales, with each error weighted by its column's energy. Uneven weights repay a wider search."""
    _, n, k = stack.shape
    ratios = 1 + torch.arange(-8, 24, dtype=torch.float32, device=stack.device) / 40
    ratios = ratios[(ratios - 1).abs().argsort(stable=True)]
    if not FOUR_BIT_TYPES[form.quant_type].sign_magnitude:
        ratios = torch.cat([ratios, -ratios])
    centres = torch.arange(-_HALF_BINS, _HALF_BINS + 1, dtype=torch.float32, device=stack.device)[:, None] / _HALF_BINS
    errors = (_nearest(centres / ratios, levels) * ratios - centres).square()
    scales = []
    for start, stop in strips(stack, stack.numel()):
        values, absmax = normalize(stack.view(-1)[start:stop].float(), form.blocksize)
        places = torch.arange(start, start + len(values), device=stack.device).clamp_(max=stop - 1)
        weights = energies[places // (n * k), places % k].view(len(absmax), -1)
        bins = values.mul_(_HALF_BINS).round_().add_(_HALF_BINS).int().view(weights.shape)
        losses = torch.nn.functional.embedding_bag(bins, errors, mode="sum", per_sample_weights=weights)
        scales.append(absmax * ratios[losses.argmin(1)])
    return torch.cat(scales)


def _ranks(weights: Tensor, scales: Tensor, moments: Tensor, levels: Tensor) -> Tensor:
    """Each weight's index into `levels`. Here a column is a row of memory, and the last to be rounded comes first."""
    order = moments.diagonal(dim1=1, dim2=2).argsort(stable=True)
    rows = torch.arange(len(order), device=order.device)[:, None], order
    weights, scales = weights.mT[rows].contiguous(), scales.mT[rows].contiguous()
    moments = moments[rows].mT[rows].contiguous()
    # With H = L·Lᵀ, the loss is a sum of squares, in which column j meets only the columns after it.
    factor, failed = torch.linalg.cholesky_ex(moments)
    if failed.any():
        factor[failed != 0] = torch.eye(factor.shape[1], dtype=factor.dtype, device=factor.device)
    errors, ranks = torch.zeros_like(weights), torch.empty_like(weights, dtype=torch.int32)
    for feedback, sweeps in (factor.mT, 1), (moments, _DESCENTS):
        diagonal = feedback.diagonal(dim1=1, dim2=2)
        feedback.div_(diagonal.clone().unsqueeze(2))
        diagonal.zero_()
        for _ in range(sweeps):
            _sweep(weights, scales, feedback, levels, errors, ranks)
    return torch.empty_like(ranks).index_put_(rows, ranks).mT


def _sweep(weights: Tensor, scales: Tensor, feedback: Tensor, levels: Tensor, errors: Tensor, ranks: Tensor) -> None:
    """From the last j to the first, round weights[j] + feedback[j]·errors, and update `errors` and `ranks`."""
    thresholds = (levels[1:] + levels[:-1]) / 2
    for first in reversed(range(0, weights.shape[1], _PANEL)):
        panel = slice(first, first + _PANEL)
        targets = torch.baddbmm(weights[:, panel], feedback[:, panel], errors)
        # Each launch costs more than its work, so views are made all at once.
        values = weights[:, panel] - errors[:, panel]
        columns = (
            *(each.split(1, 1) for each in (targets, values, scales[:, panel])),
            feedback[:, panel, panel].split(1, 2),
        )
        found = []
        for target, value, scale, shares in reversed(list(zip(*columns, strict=True))):
            found.append(torch.bucketize(target / scale, thresholds, out_int32=True))
            targets.addcmul_(shares, torch.addcmul(value, levels[found[-1]], scale, value=-1))
        ranks[:, panel] = torch.cat(found[::-1], 1)
        errors[:, panel] = weights[:, panel] - levels[ranks[:, panel]] * scales[:, panel]
