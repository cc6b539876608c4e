"""Kernels that multiply by 4-bit weights."""

from typing import NamedTuple

from .codec import SCALES
from .spec import FLOATS, HALVES, Family, Kernel, variants

GENERAL_THREADS = 256
GENERAL_TOKENS = (1, 4)
SUM_THREADS = 256


PORTABLE, HOPPER = "matmul4_portable", "matmul4_hopper"


class Tiling(NamedTuple):
    """A compiled shape of tensor-core kernel. The rest of its geometry is chosen at launch."""

    function: str
    tokens: int
    granule: int  # consecutive weights that must share a scale
    warp_rows: int  # of the weights, at most
    max_warps: int

    @property
    def family(self) -> str:
        return PORTABLE if self.function == PORTABLE else HOPPER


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
)

_POINTERS = "const {T}* x, const u8* packed"
_RESULT = "const {T}* bias, {T}* out"
_WEIGHTS = f"i32 m, i32 n, i32 k, {SCALES}, f32 book[16], const f32* custom_book, const i32* starts, i32 experts"


def _tiled(family: str, operands: str) -> tuple[Kernel, ...]:
    return tuple(
        kernel
        for tiling in TILINGS
        if tiling.family == family
        for kernel in variants(
            tiling.function,
            f"{operands}, {_RESULT}, f32* partials, {_WEIGHTS}, f32 gain, i32 geometry[15]",
            max_threads=32 * tiling.max_warps,
            T=HALVES,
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
            f"{_POINTERS}, {_RESULT}, {_WEIGHTS}",
            max_threads=GENERAL_THREADS,
            T=FLOATS,
            tokens=GENERAL_TOKENS,
        )
        + variants(
            "sum_partials",
            "const f32* partials, const {T}* bias, {T}* out, i32 splits, i32 count, i32 n",
            max_threads=SUM_THREADS,
            T=HALVES,
        ),
    ),
    Family(PORTABLE, _tiled(PORTABLE, _POINTERS), lowest_arch=80),
    Family(HOPPER, _tiled(HOPPER, "TensorMap x, TensorMap packed"), only_arch="90a"),
)
