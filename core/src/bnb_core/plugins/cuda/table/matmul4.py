"""Kernels that multiply by 4-bit weights."""

from typing import NamedTuple

from .codec import BIAS, SCALES
from .spec import FLOATS, HALVES, Family, Kernel, Struct, variants

GENERAL_THREADS = 256
GENERAL_TOKENS = (1, 4)
SUM_THREADS = 256
SUM_OUTPUTS = 4  # of a thread

# The elements of K that a warp takes in a stage.
WARP_K = 128
# Where the parts of shared memory begin. matmul4_tile.cuh describes them.
PAIR_TABLE_OFFSET = 2048
SLOTS_OFFSET = PAIR_TABLE_OFFSET + 256 * 32 * 4
SUM_PADDING = 8  # the most words that pad a token's staged sums

TURING, PORTABLE, HOPPER = "matmul4_turing", "matmul4_portable", "matmul4_hopper"


class Tiling(NamedTuple):
    """A compiled shape of tensor-core kernel. The rest of its geometry is chosen at launch."""

    function: str
    tokens: int
    granule: int  # consecutive weights that must share a scale
    warp_rows: int  # of the weights, at most
    max_warps: int

    @property
    def family(self) -> str:
        return self.function if self.function in (TURING, PORTABLE) else HOPPER

    @property
    def types(self) -> tuple[str, ...]:
        return ("f16",) if self.function == TURING else HALVES


TMA, WGMMA = "matmul4_tma", "matmul4_wgmma"
TILINGS = (
    Tiling(PORTABLE, 8, 64, 32, 16),
    Tiling(PORTABLE, 16, 64, 32, 16),
    Tiling(PORTABLE, 32, 64, 32, 16),
    Tiling(PORTABLE, 64, 64, 32, 12),
    Tiling(PORTABLE, 8, 32, 32, 16),
    Tiling(PORTABLE, 32, 32, 32, 16),
    Tiling(TMA, 8, 64, 32, 20),
    Tiling(TMA, 8, 64, 64, 12),
    Tiling(TMA, 16, 64, 64, 12),
    Tiling(TMA, 32, 64, 64, 12),
    Tiling(WGMMA, 32, 64, 16, 20),
    Tiling(WGMMA, 64, 64, 16, 20),
    Tiling(WGMMA, 96, 64, 16, 20),
    Tiling(WGMMA, 128, 64, 16, 16),
    Tiling(WGMMA, 160, 64, 16, 16),
    Tiling(WGMMA, 192, 64, 16, 12),
    Tiling(WGMMA, 224, 64, 16, 12),
    Tiling(TURING, 8, 64, 32, 16),
    Tiling(TURING, 16, 64, 32, 12),
    Tiling(TURING, 32, 64, 32, 12),
    Tiling(TURING, 64, 64, 32, 8),
    Tiling(TURING, 8, 32, 32, 16),
    Tiling(TURING, 32, 32, 32, 12),
)

# What differs between layers of one shape, but for the packed codes. `custom_codebook` may be null.
WEIGHT = Struct("Weight", "Scales scales, Bias bias, const f32* custom_codebook", (SCALES, BIAS))
PRODUCT = Struct("Product", "Weight weight, const i32* starts, T* out, i32 m, i32 n, i32 k, i32 experts", (WEIGHT,))
# Items dealt evenly: every part gets `each`, and the first `extra` parts one more.
DEAL = Struct("Deal", "i32 each, i32 extra")
# A CTA has `row_warps` by 1 << `k_shift` multiplying warps. Tiles of 16 rows are dealt to blockIdx.y, stages of K to
# blockIdx.z, and a CTA's tiles to its `row_warps`; with wgmma each warp has one, even beyond the CTA's rows.
# The rest are bytes of shared memory.
GEOMETRY = Struct(
    "Geometry",
    """i32 row_warps, i32 k_shift, i32 stages, Deal row_tiles, Deal k_stages, Deal warp_tiles,
    i32 w_plane, i32 x_plane, i32 x_offset, i32 slot_bytes, i32 scales_offset, i32 scale_plane""",
    (DEAL,),
)

_POINTERS = "const {T}* x, const u8* packed"
_PRODUCT = "*Product<{T}>, f32 codebook[16]"
_TILE_CONSTANTS = {
    "kWarpK": WARP_K,
    "kPairTableOffset": PAIR_TABLE_OFFSET,
    "kSlotsOffset": SLOTS_OFFSET,
    "kSumPadding": SUM_PADDING,
}


def _tiled(family: str, operands: str) -> tuple[Kernel, ...]:
    return tuple(
        kernel
        for tiling in TILINGS
        if tiling.family == family
        for kernel in variants(
            tiling.function,
            f"{operands}, {_PRODUCT}, f32 gain, f32* partials, Geometry geometry",
            structs=(PRODUCT, GEOMETRY),
            max_threads=32 * tiling.max_warps,
            T=tiling.types,
            tokens=[tiling.tokens],
            granule=[tiling.granule],
            warp_rows=[tiling.warp_rows],
        )
    )


FAMILIES = (
    Family(
        "matmul4",
        variants(
            "matmul4_general",
            f"{_POINTERS}, {_PRODUCT}",
            structs=(PRODUCT,),
            max_threads=GENERAL_THREADS,
            T=FLOATS,
            tokens=GENERAL_TOKENS,
        )
        + variants(
            "sum_partials",
            "const f32* partials, Weight weight, {T}* out, i32 splits, i32 count, i32 n",
            structs=(WEIGHT,),
            max_threads=SUM_THREADS,
            T=HALVES,
        ),
        constants={"kSumOutputs": SUM_OUTPUTS},
    ),
    Family(TURING, _tiled(TURING, _POINTERS), only_arch="75", constants=_TILE_CONSTANTS),
    Family(PORTABLE, _tiled(PORTABLE, _POINTERS), lowest_arch=80, constants=_TILE_CONSTANTS),
    Family(HOPPER, _tiled(HOPPER, "TensorMap x, TensorMap packed"), only_arch="90a", constants=_TILE_CONSTANTS),
)
