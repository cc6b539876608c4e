"""Kernels of a decoding step: 4-bit layers that share an input, and one token's attention."""

from .codec import BIAS
from .matmul4 import _TILE_CONSTANTS, DEAL, GEOMETRY, PRODUCT, TILINGS, TMA, WEIGHT
from .spec import HALVES, Family, Struct, variants

JOINED, ATTENTION = "matmul4_joined", "attention"
MOST_PARTS = 3
DOWN_THREADS = 512
DOWN_TOKENS = (1, 4)
ATTENTION_WARPS = 8
HEAD_WIDTHS = (64, 128, 256)

# A layer of a joined product. LoRA's matrices are read like a bias, in any float type.
PART = Struct(
    "Part",
    """Weight weight, void* out, const void* residual, Bias up, i32 rank, i32 first_rank, f32 scaling, i32 n,
    i32 first_group, Deal row_tiles""",
    (WEIGHT, BIAS, DEAL),
)
DOWN = Struct("Down", "Bias matrix, i32 first_rank", (BIAS,))

_JOINED = tuple(
    kernel
    for tiling in TILINGS
    if tiling.function == TMA
    for kernel in variants(
        JOINED,
        f"""TensorMap x, TensorMap packed0, TensorMap packed1, TensorMap packed2, Part parts[{MOST_PARTS}],
        const f32* hidden, i32 ranks, i32 m, i32 k, f32 codebook[16], f32 gain, Geometry geometry""",
        structs=(PART, GEOMETRY),
        max_threads=32 * tiling.max_warps,
        T=HALVES,
        tokens=[tiling.tokens],
        warp_rows=[tiling.warp_rows],
    )
)
_DOWN = variants(
    "lora_down",
    f"const {{T}}* x, Down downs[{MOST_PARTS}], f32* hidden, i32 m, i32 k",
    structs=(DOWN,),
    max_threads=DOWN_THREADS,
    min_blocks=2,
    T=HALVES,
    tokens=DOWN_TOKENS,
)
_ATTEND = tuple(
    kernel
    for width in HEAD_WIDTHS
    for kernel in variants(
        "attend",
        """const {T}* query, const {T}* key, const {T}* value, {T}* keys, {T}* values, const i64* place, const u8* mask,
        {T}* out, f32* partials, i32 mask_pitch, i32 heads, i32 group, i32 places, f32 scale""",
        max_threads=32 * ATTENTION_WARPS,
        T=HALVES,
        width=[width],
    )
)
_MERGE = variants(
    "merge_attention", "const f32* partials, {T}* out, i32 splits", max_threads=64, T=HALVES, width=HEAD_WIDTHS
)

FAMILIES = (
    Family(
        JOINED,
        _JOINED + _DOWN,
        only_arch="90a",
        constants=_TILE_CONSTANTS | {"kDownThreads": DOWN_THREADS},
        structs=(PRODUCT,),
    ),
    Family(ATTENTION, _ATTEND + _MERGE, lowest_arch=80, constants={"kWarps": ATTENTION_WARPS}),
)
