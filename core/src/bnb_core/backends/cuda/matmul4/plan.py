"""The ways to lay a 4-bit product over a GPU. The kernels' side of it is in matmul4_tile.cuh.

A shape has thousands, over all its numbers of tokens, so they are worked out together in arrays. These hold whole
numbers as float64, which numpy divides several times faster than integers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4 import (
    DEAL,
    GEOMETRY,
    PAIR_TABLE_OFFSET,
    PORTABLE,
    SLOTS_OFFSET,
    SUM_OUTPUTS,
    SUM_PADDING,
    TILINGS,
    TURING,
    WGMMA,
    Tiling,
)
from ....plugins.cuda.table.matmul4 import WARP_K as WARP_K

Column = NDArray[np.float64]

ROW_TILE = 16
SHARED_RESERVED_PER_CTA = 1024
_MOST_STAGE_ROWS = 512  # in all planes, for which four feeding warps fetch the scales
_MOST_ROW_TILES = 16  # a tensor map's box has at most 256 rows
_MOST_GROUPS = 65535
# More weights in flight than this only make the scales queue behind them.
_RING_BYTES = 48 << 10
_SPLITS = np.array([1.0, 2, 3, 4, 8])
_K_WARPS = np.array([1.0, 2, 4, 8, 16])

# What `TILINGS` holds, by the number of a tiling.
TOKENS, WARP_ROWS, MAX_WARPS = np.array([(each.tokens, each.warp_rows, each.max_warps) for each in TILINGS], float).T
FUNCTIONS = np.array([each.function for each in TILINGS])
IS_TURING, IS_WGMMA = FUNCTIONS == TURING, FUNCTIONS == WGMMA
# Turing's kernel is laid out like the portable one: all its warps copy, and all multiply.
IS_PORTABLE = (FUNCTIONS == PORTABLE) | IS_TURING


class Limits(NamedTuple):
    """What planning needs to know of a GPU."""

    families: frozenset[str]
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int
    capability: int = 90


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

    def serves(self, problem: Problem, limits: Limits) -> bool:
        """Whether it can run, and covers exactly this problem."""
        m, n, k, granule, _ = problem
        geometry = GEOMETRY.unpack(self.geometry)
        return (
            self.tiling.family in limits.families
            and self.shared_bytes <= limits.shared_per_block
            and granule % self.tiling.granule == 0
            and self.stored_tokens >= min(m, self.tiling.tokens)
            and (self.splits == 1 or (n % SUM_OUTPUTS == 0 and m * n < 1 << 31))
            and geometry["row_tiles"] == _deal(ceil_div(n, ROW_TILE), self.groups)
            and geometry["k_stages"] == _deal(ceil_div(k, WARP_K * self.k_warps), self.splits)
        )

    def __str__(self) -> str:
        return (
            f"tiles of {self.tiling.tokens} tokens by {self.rows} rows, {self.row_warps}x{self.k_warps} warps, "
            f"{self.stages} stages, {f'K split {self.splits} ways' if self.splits > 1 else 'K not split'}"
        )


class Candidates(NamedTuple):
    """Plans, one at each index. `problem` and `tiling` are numbers in the list of problems and in `TILINGS`."""

    problem: NDArray[np.intp]
    tiling: NDArray[np.intp]
    groups: Column
    splits: Column
    k_warps: Column
    rows: Column
    row_warps: Column
    warps: Column
    stored_tokens: Column
    stages: Column
    shared_bytes: Column
    w_plane: Column
    x_plane: Column
    x_offset: Column
    slot_bytes: Column
    scales_offset: Column
    scale_plane: Column

    def take(self, indices: NDArray[np.intp]) -> "Candidates":
        return Candidates._make(column[indices] for column in self)

    def plan(self, index: int, n: int, k: int) -> Plan:
        values = [int(column[index]) for column in self]
        _, tiling, groups, splits, k_warps, rows, row_warps, warps, stored_tokens, stages, shared_bytes, *sizes = values
        geometry = GEOMETRY.pack(
            row_warps=row_warps,
            k_shift=k_warps.bit_length() - 1,
            stages=stages,
            row_tiles=_deal(ceil_div(n, ROW_TILE), groups),
            k_stages=_deal(ceil_div(k, WARP_K * k_warps), splits),
            warp_tiles=_deal(max(rows // ROW_TILE, row_warps), row_warps),
            **dict(zip(self._fields[-len(sizes) :], sizes, strict=True)),
        )
        launch = groups, splits, 32 * warps, shared_bytes, geometry
        return Plan(TILINGS[tiling], *launch, rows, stored_tokens, row_warps, k_warps, stages)


_pack_deal = DEAL.packer("each", "extra")


def _deal(items: int, parts: int) -> bytes:
    return _pack_deal(*divmod(items, parts))


def cover(size: Column | float, tile: Column | float) -> Column:
    """`ceil_div` for columns."""
    tiles: Column = np.ceil(size / tile)
    return tiles


def _grids(
    problems: Sequence[Problem], limits: Limits, most_tokens: Mapping[str, float]
) -> tuple[NDArray[np.intp], NDArray[np.intp], Column, Column]:
    """The problem, tiling, groups and splits of the grids that fill the multiprocessors evenly, once or twice over."""
    _, n, _, granule, _ = problems[0]
    m, batches = np.array([(each.m, each.batches) for each in problems], float).T[:, :, None]
    most = [
        most_tokens.get(each.family, math.inf) if each.family in limits.families and each.granule == granule else 0
        for each in TILINGS
    ]
    problem, tiling = np.nonzero((m <= most) & (np.minimum(m, 128) <= 4 * TOKENS) & (8 * m + 24 >= 4 * TOKENS))

    row_tiles, splits = ceil_div(n, ROW_TILE), _SPLITS[:1] if n % SUM_OUTPUTS else _SPLITS
    per_group = (batches * cover(m, TOKENS))[problem, tiling, None] * splits
    fewest_groups = cover(row_tiles, np.where(IS_WGMMA, (MAX_WARPS - 1) // 4 * 4, _MOST_ROW_TILES))
    waves = cover(fewest_groups[tiling, None] * per_group, limits.multiprocessors)
    pair, split = np.nonzero((splits == 1) | (waves <= 2))
    waves, per_group = waves[pair, split, None], per_group[pair, split, None]

    groups = np.minimum(row_tiles, np.floor((waves * [1, 1, 2] + [0, 1, 0]) * limits.multiprocessors / per_group))
    # They ascend, so this drops zeros and repeats.
    grid, choice = np.nonzero((np.diff(groups, prepend=0) > 0) & (groups <= _MOST_GROUPS))
    return problem[pair[grid]], tiling[pair[grid]], groups[grid, choice], splits[split[grid]]


def lay_out(problems: Sequence[Problem], limits: Limits, most_tokens: Mapping[str, float]) -> Candidates:
    """Every plan for each of `problems`, which differ only in `m` and `batches`, in their order.

    A family in `most_tokens` serves no more tokens than that.
    """
    _, n, k, granule, _ = problems[0]
    problem, tiling, groups, splits = _grids(problems, limits, most_tokens)
    rows = ROW_TILE * cover(ceil_div(n, ROW_TILE), groups)
    least = cover(rows, WARP_ROWS[tiling])
    least = np.where(IS_WGMMA[tiling], 4 * cover(least, 4), least)
    most_k_warps = np.minimum(MAX_WARPS[tiling] / least, _MOST_STAGE_ROWS / rows) * (rows <= ROW_TILE * _MOST_ROW_TILES)
    grid, k_shift = np.nonzero(most_k_warps[:, None] >= _K_WARPS)
    problem, tiling = problem[grid], tiling[grid]
    groups, splits, rows, least = (each[grid] for each in (groups, splits, rows, least))

    k_warps, k_stages = _K_WARPS[k_shift], cover(k, WARP_K * _K_WARPS)[k_shift]
    portable, turing, tokens = IS_PORTABLE[tiling], IS_TURING[tiling], TOKENS[tiling]
    stored_tokens = np.where(tokens == 8, np.array([min(each.m, 8) for each in problems])[problem], tokens)
    # Where warps are few and tall, one more may give each of the four schedulers as many.
    row_warps = least + ((WARP_ROWS[tiling] > 32) & (least == 3) & (k_warps <= 2))
    # Turing's warps hold a stage's activations in registers, as matmul4_turing.cu says.
    token_sweeps = np.where(tokens == 8, 2, np.where(tokens <= 32, 4, 8))
    row_warps = np.maximum(row_warps, turing * cover(stored_tokens, 2 * token_sweeps))
    covered_rows = np.maximum(rows, ROW_TILE * row_warps)
    warps = row_warps * k_warps + ~portable * np.where(rows * k_warps <= 256, 2, 4)

    granules = WARP_K // granule
    # The planes of weights and of scales are staggered, since neighbouring lanes write to different ones.
    w_plane, x_plane = 64 * (rows + portable), 128 * stored_tokens
    scale_plane = 4 * (covered_rows * granules + np.maximum(granules, 32 / k_warps))
    alignment = np.where(portable, 128.0, 1024.0)
    x_offset = cover(k_warps * w_plane, alignment) * alignment
    scales_offset = x_offset + 2 * k_warps * x_plane
    slot = cover(scales_offset + k_warps * scale_plane, alignment) * alignment

    # cp.async refills a slot a stage after its use, so it needs one more.
    in_flight = np.maximum(3 + portable, np.floor(_RING_BYTES / (k_warps * w_plane)))
    useful = np.minimum(np.minimum(cover(k_stages, splits) + portable, 4), in_flight)
    # On Turing the stage in flight is in registers, so one slot is enough.
    useful = np.where(turing, np.minimum(cover(k_stages, splits), 2), useful)
    staged_sums = 4 * k_warps * stored_tokens * (covered_rows + SUM_PADDING)
    # As many stages as fit with two CTAs on a multiprocessor, and with one.
    two_ctas = limits.shared_per_multiprocessor // 2 - SHARED_RESERVED_PER_CTA
    budgets = np.array(sorted([two_ctas, limits.shared_per_block]), float)[:, None]
    stages = np.minimum(useful, np.floor((budgets - SLOTS_OFFSET) / slot))
    shared_bytes = np.maximum(SLOTS_OFFSET + stages * slot, PAIR_TABLE_OFFSET + staged_sums)
    runs = (stages >= np.minimum(useful, 2 - turing)) & (shared_bytes <= budgets)
    runs &= (warps <= MAX_WARPS[tiling]) & (splits <= k_stages)
    runs[1] &= ~runs[0] | (stages[0] != stages[1])
    # Once a number of warps along K does not fit, more are not tried.
    position = np.arange(len(grid))
    runs &= np.maximum.accumulate(np.where(runs[0] | runs[1], -1, position)) < position - k_shift

    kept, budget = np.nonzero(runs.T)
    before = problem, tiling, groups, splits, k_warps, rows, row_warps, warps, stored_tokens
    sizes = w_plane, x_plane, x_offset, slot, scales_offset, scale_plane
    return Candidates._make(
        [
            *(each[kept] for each in before),
            stages[budget, kept],
            shared_bytes[budget, kept],
            *(each[kept] for each in sizes),
        ]
    )


def candidates(problem: Problem, limits: Limits) -> Iterator[Plan]:
    """Every plan that the planner would consider."""
    found = lay_out([problem], limits, {})
    return (found.plan(index, problem.n, problem.k) for index in range(len(found.problem)))
