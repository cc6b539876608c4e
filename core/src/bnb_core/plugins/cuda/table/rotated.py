"""Kernels that rotate the operands of a 4-bit product and round them to int8, and Hopper's product of those."""

from .codec import BIAS, SCALES
from .spec import FLOATS, HALVES, Family, Struct, variants

# As in `formats.rotation`.
GROUP, LEAST_SCALE_EXPONENT = 64, -80
# The kernels that hold whole rows have this many values in each thread, and registers for so many threads.
VALUES_HELD, ROW_THREADS = 64, 1024
# `rotate_4bit_columns` fits this many CTAs on a multiprocessor of Hopper.
WEIGHT_THREADS, COLUMN_CTAS = 256, 2
# The columns that one of those CTAs takes, its rows in each turn, and the shared memory for their codes and scales.
STRIP, TURN_ROWS = 4 * GROUP, 2 * GROUP
STAGE_BYTES = TURN_ROWS * STRIP // 2 + 4 * (TURN_ROWS + 8) * STRIP // GROUP

# A tile of `rotated_wgmma` has this many tokens, and one of these widths. A warp holds WARP_TOKENS of them.
TILE, WIDTHS, WARP_TOKENS = 128, (128, 192, 224, 256), 16
WGMMA_THREADS = 384
_RING_BYTES = 192 << 10
# After the ring of stages come two buffers of 128 bytes for each token, and then the ring's barriers.
WGMMA_BYTES = _RING_BYTES + 2 * 128 * TILE + 128
_PRODUCT = Struct(
    "RotatedProduct",
    "const f32* row_scales, const f32* weight_scales, Bias bias, i32 m, i32 n, i32 k, i32 rank, u32 adds",
    (BIAS,),
)

_WEIGHT = "const u8* packed, Scales scales, f32 codebook[16]"

FAMILIES = (
    Family(
        "rotated",
        variants(
            "rotate_input",
            "const {T}* x, i8* codes, f32* scales, i32 k, i32 pitch",
            max_threads=ROW_THREADS,
            T=FLOATS,
        )
        + variants(
            "rotate_4bit_rows",
            f"{_WEIGHT}, i8* codes, f32* row_scales, i32 n, i32 k, i32 pitch, u32 teams",
            max_threads=ROW_THREADS,
            structs=(SCALES,),
        )
        + variants(
            "rotate_4bit_columns",
            f"{_WEIGHT}, u32* maxima, i8* codes, f32* column_scales, i32 n, i32 k, i32 pitch",
            max_threads=WEIGHT_THREADS,
            min_blocks=COLUMN_CTAS,
            structs=(SCALES,),
            writes=(0, 1),
        ),
        lowest_arch=80,
        constants={
            "kGroup": GROUP,
            "kLeastScaleExponent": LEAST_SCALE_EXPONENT,
            "kPiecesHeld": VALUES_HELD // 16,
            "kStripSquares": STRIP // GROUP,
            "kStageBytes": STAGE_BYTES,
        },
    ),
    Family(
        "rotated_wgmma",
        variants(
            "rotated_wgmma",
            "TensorMap codes, TensorMap weight, TensorMap left, TensorMap right, TensorMap out, *RotatedProduct",
            max_threads=WGMMA_THREADS,
            structs=(_PRODUCT,),
            T=HALVES,
            width=WIDTHS,
        ),
        only_arch="90a",
        constants={"kTileTokens": TILE, "kThreads": WGMMA_THREADS, "kRingBytes": _RING_BYTES},
    ),
)
