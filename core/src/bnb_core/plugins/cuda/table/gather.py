"""Kernels that decode chosen rows of a quantized table."""

from .codec import SCALES
from .spec import FLOATS, Family, variants

GATHER_THREADS = 256

_ROWS = "const u8* rows, i32 wide, i64 count, i64 n, i64 k, const u8* codes, {T}* out"

FAMILIES = (
    Family(
        "gather",
        variants(
            "gather_4bit",
            f"{_ROWS}, Scales scales, f32 codebook[16]",
            structs=(SCALES,),
            max_threads=GATHER_THREADS,
            T=FLOATS,
        )
        + variants("gather_int8", f"{_ROWS}, const f32* scales", max_threads=GATHER_THREADS, T=FLOATS),
    ),
)
