"""Kernels that search each block's scale."""

from .codec import QUANTIZE_THREADS
from .spec import FLOATS, Family, variants

# Those of `formats.scale_search`, which this package cannot import.
HALF_BINS, LARGEST = 127, 1 << 15
CTAS_PER_MULTIPROCESSOR = 2

FAMILIES = (
    Family(
        "scale_search",
        variants(
            "search_4bit",
            """const {T}* x, u8* packed, f32* absmax, i64 n, i32 block_shift,
            f32 thresholds[16], u32 codes[16], i32 sign_magnitude,
            const u16* errors, f32 ratios[16], f32 inverses[16]""",
            max_threads=QUANTIZE_THREADS,
            min_blocks=CTAS_PER_MULTIPROCESSOR,
            T=FLOATS,
        ),
        constants={"kThreads": QUANTIZE_THREADS, "kTilesInFlight": 1, "kHalfBins": HALF_BINS, "kLargest": LARGEST},
    ),
)
