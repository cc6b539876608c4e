"""The ways to lay a 4-bit product over a GPU. The kernels' side of it is in matmul4_tile.cuh."""

import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4 import PORTABLE, TILINGS, WGMMA, Tiling

WARP_K = 128
ROW_TILE = 16
SHARED_RESERVED_PER_CTA = 1024
_PAIR_TABLE_OFFSET = 2048
_SLOTS_OFFSET = _PAIR_TABLE_OFFSET + 256 * 32 * 4
_MOST_STAGE_ROWS = 512  # in all planes, for which four feeding warps fetch the scales
_MOST_ROW_TILES = 16  # a tensor map's box has at most 256 rows
_MOST_GROUPS = 65535
# More weights in flight than this only make the scales queue behind them.
_RING_BYTES = 48 << 10


class Limits(NamedTuple):
    """What planning needs to know of a GPU."""

    families: frozenset[str]
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int


class Problem(NamedTuple):
    """`batches` times x[m, k] by the transpose of W[n, k], where `granule` consecutive weights share a scale."""

    m: int
    n: int
    k: int
    granule: int
    batches: int = 1


class Plan(NamedTuple):
    """A kernel and its launch. It serves any number of tokens, unless it stores fewer than a whole tile's."""

    tiling: Tiling
    groups: int  # of rows of W
    splits: int  # of K
    threads: int
    shared_bytes: int
    geometry: bytes
    rows: int  # that a CTA has at most
    stored_tokens: int
    row_warps: int
    k_warps: int
    stages: int


def _row_warps(tiling: Tiling, rows: int, k_warps: int) -> int:
    least = ceil_div(rows, tiling.warp_rows)
    if tiling.function == WGMMA:
        return 4 * ceil_div(least, 4)
    # Where warps are few and tall, one more may give each of the four schedulers as many.
    return least + (tiling.warp_rows > 32 and least == 3 and k_warps <= 2)


def _lay_out(problem: Problem, tiling: Tiling, groups: int, splits: int, k_warps: int, budget: int) -> Plan | None:
    """The plan with as many stages as `budget` bytes of shared memory hold, or None if it cannot run."""
    m, n, k, *_ = problem
    portable = tiling.family == PORTABLE
    row_tiles, k_stages = ceil_div(n, ROW_TILE), ceil_div(k, WARP_K * k_warps)
    rows = ROW_TILE * ceil_div(row_tiles, groups)
    row_warps = _row_warps(tiling, rows, k_warps)
    covered_rows = max(rows, ROW_TILE * row_warps)
    warps = row_warps * k_warps + (0 if portable else 2 if rows * k_warps <= 256 else 4)
    if warps > tiling.max_warps or rows * k_warps > _MOST_STAGE_ROWS:
        return None
    if rows > ROW_TILE * _MOST_ROW_TILES or splits > k_stages:
        return None

    stored_tokens = min(m, 8) if tiling.tokens == 8 else tiling.tokens
    granules = WARP_K // tiling.granule
    # The planes of weights and of scales are staggered, since neighbouring lanes write to different ones.
    w_plane, x_plane = 64 * (rows + portable), 128 * stored_tokens
    scale_plane = 4 * (covered_rows * granules + max(granules, 32 // k_warps))
    alignment = 128 if portable else 1024
    x_offset = ceil_div(k_warps * w_plane, alignment) * alignment
    scales_offset = x_offset + 2 * k_warps * x_plane
    slot = ceil_div(scales_offset + k_warps * scale_plane, alignment) * alignment

    # cp.async refills a slot a stage after its use, so it needs one more.
    useful = min(ceil_div(k_stages, splits) + portable, 4, max(3 + portable, _RING_BYTES // (k_warps * w_plane)))
    stages = min(useful, (budget - _SLOTS_OFFSET) // slot)
    staged_sums = 4 * k_warps * stored_tokens * (covered_rows + 8)
    shared_bytes = max(_SLOTS_OFFSET + stages * slot, _PAIR_TABLE_OFFSET + staged_sums)
    if stages < min(useful, 2) or shared_bytes > budget:
        return None

    deals = *divmod(row_tiles, groups), *divmod(k_stages, splits), *divmod(covered_rows // ROW_TILE, row_warps)
    sizes = w_plane, x_plane, x_offset, slot, scales_offset, scale_plane
    geometry = struct.pack("15i", row_warps, k_warps.bit_length() - 1, stages, *deals, *sizes)
    launch = groups, splits, 32 * warps, shared_bytes, geometry
    return Plan(tiling, *launch, rows, stored_tokens, row_warps, k_warps, stages)


def _serves(tiling: Tiling, problem: Problem, limits: Limits) -> bool:
    return (
        tiling.family in limits.families
        and tiling.granule == problem.granule
        and min(problem.m, 128) <= 4 * tiling.tokens <= 8 * problem.m + 24
    )


def candidates(problem: Problem, limits: Limits) -> Iterator[Plan]:
    """The plans whose CTAs fill the multiprocessors evenly, one or two at a time."""
    row_tiles = ceil_div(problem.n, ROW_TILE)
    budgets = {limits.shared_per_block, limits.shared_per_multiprocessor // 2 - SHARED_RESERVED_PER_CTA}
    # `sum_partials` takes four outputs at a time.
    split_choices = (1,) if problem.n % 4 else (1, 2, 3, 4, 8)
    for tiling, splits in itertools.product((t for t in TILINGS if _serves(t, problem, limits)), split_choices):
        per_group = problem.batches * ceil_div(problem.m, tiling.tokens) * splits
        most_tiles = (tiling.max_warps - 1) // 4 * 4 if tiling.function == WGMMA else _MOST_ROW_TILES
        waves = ceil_div(ceil_div(row_tiles, most_tiles) * per_group, limits.multiprocessors)
        if splits > 1 and waves > 2:
            continue
        group_choices = {min(row_tiles, w * limits.multiprocessors // per_group) for w in (waves, waves + 1, 2 * waves)}
        for groups in sorted(choice for choice in group_choices if 0 < choice <= _MOST_GROUPS):
            for k_warps in (1, 2, 4, 8, 16):
                plans = [_lay_out(problem, tiling, groups, splits, k_warps, budget) for budget in sorted(budgets)]
                if not any(plans):  # more warps would not fit either
                    break
                yield from dict.fromkeys(filter(None, plans))
