"""The kernels of LLM.int8."""

from .codec import BIAS
from .spec import FLOATS, Family, Kernel, Struct, variants

ROW_THREADS = 1024
FLAG_THREADS = 128
DECODE_THREADS = 256
GENERAL_THREADS = 256
STREAM_THREADS = 512
MMA_THREADS = 256
GATHER_THREADS = 256
WGMMA_THREADS = 384

# The tokens and weight rows that a warp of `int8_general` takes.
GENERAL_TOKENS, GENERAL_ROWS = 8, 4
# The columns that a warp of `int8_stream` takes at a time, and the words that pad each row of its partial sums.
STREAM_STEP, STREAM_PADDING = 128, 4
# The tokens of a tile, and the bytes of each in a stage.
TILE = 128
# Stages of shared memory must be aligned to this, so a launch asks for as much more.
STAGE_ALIGNMENT = 1024
MMA_STAGES = 3
WGMMA_RING_BYTES = 192 << 10
# The rows that a warp of `int8_gather` takes.
GATHER_ROWS = 8

# What differs between layers of one shape. int8_product.cuh describes the fields.
WEIGHT = Struct("Weight", "const i8* codes, const f32* scales, Bias bias", (BIAS,))
PRODUCT = Struct(
    "Product",
    """const i8* codes, const f32* row_scales, const T* x, const i32* outliers, Weight weight, T* out,
    i32 m, i32 n, i32 k""",
    (WEIGHT,),
)
_TILES = {"kTileTokens": TILE, "kTileDepth": TILE, "kTileWarps": MMA_THREADS // 32, "kStageAlignment": STAGE_ALIGNMENT}


def _products(
    function: str, threads: int, min_blocks: int = 1, before: str = "", **axes: tuple[int, ...]
) -> tuple[Kernel, ...]:
    """For i32 the result is the plain integer product."""
    return variants(
        function,
        before + "*Product<{T}>",
        max_threads=threads,
        min_blocks=min_blocks,
        structs=(PRODUCT,),
        T=(*FLOATS, "i32"),
        **axes,
    )


FAMILIES = (
    Family(
        "int8_rows",
        variants(
            "int8_flag", "const {T}* x, u32* flags, i32 m, i32 k, f32 threshold", max_threads=FLAG_THREADS, T=FLOATS
        )
        + variants(
            "int8_quantize",
            "const {T}* x, const u32* flags, i8* codes, f32* scales, i32* outliers, i32 m, i32 k, f32 threshold",
            max_threads=ROW_THREADS,
            T=FLOATS,
        )
        + variants(
            "int8_dequantize",
            "const i8* codes, const f32* scales, {T}* out, i32 k",
            max_threads=DECODE_THREADS,
            T=FLOATS,
        ),
    ),
    Family(
        "int8_general",
        _products("int8_general", GENERAL_THREADS),
        constants={"kTokens": GENERAL_TOKENS, "kRows": GENERAL_ROWS, "kWarps": GENERAL_THREADS // 32},
    ),
    Family(
        "int8_stream",
        _products("int8_stream", STREAM_THREADS, min_blocks=2, tokens=(8, 16))
        + _products("int8_stream", STREAM_THREADS, tokens=(32,)),
        lowest_arch=75,
        constants={"kStep": STREAM_STEP, "kPadding": STREAM_PADDING},
    ),
    Family("int8_turing", _products("int8_turing", MMA_THREADS, min_blocks=2), only_arch="75", constants=_TILES),
    Family(
        "int8_mma",
        _products("int8_mma", MMA_THREADS, min_blocks=2),
        lowest_arch=80,
        constants={**_TILES, "kStages": MMA_STAGES},
    ),
    Family(
        "int8_wgmma",
        _products(
            "int8_wgmma",
            WGMMA_THREADS,
            before="TensorMap codes_map, TensorMap weight_map, TensorMap gathered_map, i32 capacity, ",
            width=(TILE, 2 * TILE),
        )
        + variants(
            "int8_gather",
            "const {T}* x, const i8* weight, const i32* outliers, u32* gathered, i32 m, i32 n, i32 k, i32 capacity",
            max_threads=GATHER_THREADS,
            T=FLOATS,
        ),
        only_arch="90a",
        constants={**_TILES, "kThreads": WGMMA_THREADS, "kRingBytes": WGMMA_RING_BYTES, "kGatherRows": GATHER_ROWS},
    ),
)
