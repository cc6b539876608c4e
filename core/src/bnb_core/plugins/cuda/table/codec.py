"""Kernels that quantize and dequantize blocks."""

from .spec import FLOATS, Family, Struct, variants

QUANTIZE_THREADS = 512
DEQUANTIZE_THREADS = 256
# A thread handles this many groups of eight elements at a time.
GROUPS_PER_THREAD = 4

# `formats.scales.Scales`. For plain scales, `codes` is null and `group_shift` 0.
SCALES = Struct(
    "Scales",
    """const f32* absmax, const u8* codes, const f32* codebook, const f32* offset_pointer,
    i32 block_shift, i32 group_shift""",
)
# One value for each output, or null: in float32, in float16, or else in bfloat16.
BIAS = Struct("Bias", "const void* values, i32 is_f32, i32 is_f16")

FAMILIES = (
    Family(
        "quantize",
        variants(
            "quantize_4bit",
            """const {T}* x, u8* packed, f32* absmax, i64 n, i32 block_shift,
            f32 thresholds[16], u32 codes[16], i32 sign_magnitude""",
            max_threads=QUANTIZE_THREADS,
            min_blocks=2,
            T=FLOATS,
        )
        + variants(
            "quantize_8bit",
            "const {T}* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* codebook",
            max_threads=QUANTIZE_THREADS,
            min_blocks=2,
            T=FLOATS,
        )
        + variants(
            "quantize_scales",
            """const f32* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* codebook,
            const f32* mean, u32 nan_code, f32* offset_out, f32* codebook_out""",
            max_threads=QUANTIZE_THREADS,
            min_blocks=2,
        ),
        constants={"kThreads": QUANTIZE_THREADS, "kTilesInFlight": GROUPS_PER_THREAD},
    ),
    Family(
        "dequantize",
        variants(
            "dequantize_4bit",
            "const u8* packed, {T}* out, i64 first, i64 n, Scales scales, f32 codebook[16]",
            structs=(SCALES,),
            max_threads=DEQUANTIZE_THREADS,
            T=FLOATS,
        )
        + variants(
            "dequantize_8bit",
            "const u8* codes, {T}* out, i64 n, const f32* absmax, i32 block_shift, const f32* codebook",
            max_threads=DEQUANTIZE_THREADS,
            T=FLOATS,
        ),
        constants={"kThreads": DEQUANTIZE_THREADS, "kTilesInFlight": GROUPS_PER_THREAD},
    ),
)
