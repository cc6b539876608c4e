"""Kernels that quantize and dequantize blocks."""

from .spec import FLOATS, Family, variants

QUANTIZE_THREADS = 512
DEQUANTIZE_THREADS = 256
# A thread handles this many groups of eight elements at a time.
GROUPS_PER_THREAD = 4

# The fields of `Scales` in scales.cuh.
SCALES = """const f32* absmax, const u8* scale_codes, const f32* scale_book, const f32* scale_offset,
    i32 block_shift, i32 group_shift"""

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
            "const {T}* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* book",
            max_threads=QUANTIZE_THREADS,
            min_blocks=2,
            T=FLOATS,
        )
        + variants(
            "quantize_scales",
            """const f32* x, u8* codes, f32* absmax, i64 n, i32 block_shift, const f32* book,
            const f32* mean, u32 nan_code, f32* offset_out, f32* book_out""",
            max_threads=QUANTIZE_THREADS,
            min_blocks=2,
        ),
    ),
    Family(
        "dequantize",
        variants(
            "dequantize_4bit",
            f"const u8* packed, {{T}}* out, i64 first, i64 n, {SCALES}, f32 book[16]",
            max_threads=DEQUANTIZE_THREADS,
            T=FLOATS,
        )
        + variants(
            "dequantize_8bit",
            f"const u8* codes, {{T}}* out, i64 n, {SCALES}, const f32* book",
            max_threads=DEQUANTIZE_THREADS,
            T=FLOATS,
        ),
    ),
)
