"""Kernels that multiply many tokens by 4-bit weights, and those of the transposed product."""

from typing import NamedTuple

from .matmul4 import DEAL, PRODUCT
from .spec import HALVES, Family, Struct, variants

LARGE, TRANSPOSED = "matmul4_large", "matmul4_transposed"

STAGE = 64  # elements of the reduction
# Shared memory begins with the tables of pair_table.cuh. The large product's barriers follow, and then its ring.
TABLES_BYTES = 256 * 32 * 4 + 256 * 4
RING_OFFSET = TABLES_BYTES + 1024
FLAG_BYTES = 128  # before the sums that a warp hands over

TRANSPOSED_TOKENS = (16, 32, 64)
TRANSPOSED_THREADS, TRANSPOSED_COLUMNS, TRANSPOSED_SLOTS = 256, 256, 4


class Shape(NamedTuple):
    """A compiled shape of the large product's kernel."""

    transposed: int
    tokens: int
    tiles: int  # of 64 outputs, for each warpgroup
    groups: int  # warpgroups that multiply

    @property
    def outputs(self) -> int:
        return 64 * self.tiles * self.groups

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def slot_bytes(self) -> int:
        return 128 * self.tokens + 32 * self.outputs + 1024 * self.transposed


SHAPES = (
    Shape(0, 128, 1, 3),
    Shape(0, 160, 1, 3),
    Shape(0, 192, 1, 3),
    Shape(0, 192, 1, 2),
    Shape(0, 224, 1, 2),
    Shape(0, 256, 1, 2),
    Shape(1, 64, 2, 2),
    Shape(1, 128, 1, 2),
    Shape(1, 128, 2, 2),
    Shape(1, 160, 2, 2),
    Shape(1, 192, 1, 2),
    Shape(1, 224, 1, 2),
    Shape(1, 256, 1, 2),
)

# large_schedule.cuh describes it. `output_tiles` counts those of a whole cluster, of 1 << `cluster_shift` CTAs.
SCHEDULE = Struct(
    "Schedule",
    """i32 slots, i32 cluster_shift, i32 token_tiles, i32 output_tiles, i32 band, i32 depth, i32 shared_tiles,
    Deal stages, i32 adds""",
    (DEAL,),
)
# low_rank.cuh describes it.
LOW_RANK = Struct("LowRank", "const void* left, const void* right, i32 pitch, i32 rank")

_PRODUCT = "*Product<{T}>, f32 codebook[16], f32 gain"

FAMILIES = (
    Family(
        LARGE,
        tuple(
            kernel
            for shape in SHAPES
            for kernel in variants(
                LARGE,
                f"TensorMap x, TensorMap packed, {_PRODUCT}, u8* handovers, Schedule schedule, LowRank term",
                structs=(PRODUCT, SCHEDULE, LOW_RANK),
                max_threads=shape.threads,
                T=HALVES,
                transposed=[shape.transposed],
                tokens=[shape.tokens],
                tiles=[shape.tiles],
                groups=[shape.groups],
            )
        ),
        only_arch="90a",
        constants={"kTablesBytes": TABLES_BYTES, "kRingOffset": RING_OFFSET, "kFlagBytes": FLAG_BYTES},
    ),
    Family(
        TRANSPOSED,
        tuple(
            kernel
            for tokens in TRANSPOSED_TOKENS
            for kernel in variants(
                TRANSPOSED,
                f"const {{T}}* x, const u8* packed, {_PRODUCT}, f32* partials, Deal stages",
                structs=(PRODUCT, DEAL),
                max_threads=TRANSPOSED_THREADS,
                min_blocks=1 if tokens == 64 else 2,
                T=HALVES,
                tokens=[tokens],
            )
        ),
        lowest_arch=80,
        constants={"kTablesBytes": TABLES_BYTES, "kColumns": TRANSPOSED_COLUMNS, "kSlots": TRANSPOSED_SLOTS},
    ),
)
