"""The ways to lay a 4-bit product over a GPU. The kernels' side of it is in matmul4_tile.cuh."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ..plugins.table.matmul4 import PORTABLE, TILINGS, WGMMA, Tiling

WARP_K = 128
ROW_TILE = 16
_PAIR_TABLE_OFFSET = 2048
_SLOTS_OFFSET = _PAIR_TABLE_OFFSET + 256 * 32 * 4
_SHARED_RESERVED_PER_CTA = 1024
_MAX_GRID_Y = 65535
_MAX_BOX_ROWS = 256


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Limits(NamedTuple):
    """What planning needs to know of a GPU."""

    families: frozenset[str]
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int


class Problem(NamedTuple):
    """x[m, k] times the transpose of W[n, k], where `granule` consecutive weights always share a scale."""

    m: int
    n: int
    k: int
    granule: int


class Plan(NamedTuple):
    """A kernel and everything about its launch but the tensors."""

    tiling: Tiling
    grid: tuple[int, int, int]  # token tiles, row groups, splits of K
    threads: int
    shared_bytes: int
    geometry: bytes
    rows: int  # of W, that a CTA has at most
    stored_tokens: int
    k_warps: int
    stages: int


def lay_out(
    problem: Problem, tiling: Tiling, groups: int, splits: int, k_warps: int, budget: int, ring: int = 1 << 16
) -> Plan | None:
    """The plan with as many stages as `budget` bytes of shared memory hold, or None if it cannot run."""
    m, n, k, _ = problem
    row_tiles, k_stages = ceil_div(n, ROW_TILE), ceil_div(k, WARP_K * k_warps)
    rows = ROW_TILE * ceil_div(row_tiles, groups)
    row_warps = 4 * ceil_div(rows, 64) if tiling.function == WGMMA else ceil_div(rows, 32)
    warp_rows = row_warps * (16 if tiling.function == WGMMA else 32)
    portable = tiling.family == PORTABLE
    feeders = 0 if portable else 2 if warp_rows * k_warps <= 256 else 4
    warps = row_warps * k_warps + feeders
    if (
        row_warps * k_warps > 16
        or warps > tiling.max_warps
        or groups > min(row_tiles, _MAX_GRID_Y)
        or splits > k_stages
    ):
        return None
    if (splits > 1 and n % 4) or (not portable and (k % WARP_K or rows > _MAX_BOX_ROWS)):
        return None

    stored_tokens = min(m, 8) if tiling.tokens == 8 else tiling.tokens
    # A quarter warp of cp.async writes to two planes, so these are staggered over the banks.
    w_plane, x_plane = 64 * (rows + portable), 128 * stored_tokens
    alignment = 128 if portable else 1024
    x_offset = ceil_div(k_warps * w_plane, alignment) * alignment
    granules = WARP_K // tiling.granule
    scale_plane = 4 * (warp_rows * granules + max(granules, 32 // k_warps))
    scales_offset = x_offset + 2 * k_warps * x_plane
    slot = ceil_div(scales_offset + k_warps * scale_plane, alignment) * alignment

    # cp.async refills a slot a stage after it was used, and wgmma gives one back a stage late.
    length = ceil_div(k_stages, splits)
    useful = min(length + 1, 4) if portable else min(length, 16, max(3, ring // (k_warps * w_plane)))
    stages = min(useful, (budget - _SLOTS_OFFSET) // slot)
    staged_sums = 4 * k_warps * min(m, tiling.tokens) * (warp_rows + 8)
    shared_bytes = max(_SLOTS_OFFSET + stages * slot, _PAIR_TABLE_OFFSET + staged_sums)
    if stages < min(useful, 2) or shared_bytes > budget:
        return None

    deals = *divmod(row_tiles, groups), *divmod(k_stages, splits)
    sizes = w_plane, x_plane, x_offset, slot, scales_offset, scale_plane
    geometry = struct.pack("16i", row_warps, k_warps.bit_length() - 1, stages, *deals, *sizes, 0, 0, 0)
    grid = ceil_div(m, tiling.tokens), groups, splits
    threads = 32 * warps
    return Plan(tiling, grid, threads, shared_bytes, geometry, rows, stored_tokens, k_warps, stages)


def candidates(problem: Problem, limits: Limits) -> Iterator[Plan]:
    """The plans that fill the GPU's multiprocessors evenly."""
    m, n, _, granule = problem
    half = limits.shared_per_multiprocessor // 2 - _SHARED_RESERVED_PER_CTA
    row_tiles = ceil_div(n, ROW_TILE)
    for tiling in TILINGS:
        if tiling.family not in limits.families or tiling.granule != granule:
            continue
        if not min(m, 128) / 4 <= tiling.tokens < max(2 * m, 17):
            continue
        for splits in (1, 2, 3, 4, 6, 8):
            others = ceil_div(m, tiling.tokens) * splits
            most_tiles = min(16, (tiling.max_warps - 1) // 4 * 4 if tiling.function == WGMMA else 16)
            least = ceil_div(ceil_div(row_tiles, most_tiles) * others, limits.multiprocessors)
            options = {
                min(row_tiles, waves * limits.multiprocessors // others) for waves in {least, least + 1, 2 * least}
            }
            for groups in sorted(options - {0}):
                for k_warps in (1, 2, 4, 8, 16):
                    plans = (
                        lay_out(problem, tiling, groups, splits, k_warps, b, ring)
                        for b in (limits.shared_per_block, half)
                        for ring in (40 << 10, 64 << 10, 100 << 10)
                    )
                    yield from dict.fromkeys(plan for plan in plans if plan and plan.threads >= 128)
