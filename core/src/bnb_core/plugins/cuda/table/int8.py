"""The kernels of LLM.int8."""

from .spec import FLOATS, Family, variants

ROW_THREADS = 1024
FLAG_THREADS = 128
DECODE_THREADS = 256
GENERAL_THREADS = 256
STREAM_THREADS = 512
MMA_THREADS = 256
GATHER_THREADS = 256
WGMMA_THREADS = 384

# The fields of `Product` in int8_product.cuh. For i32 the result is the plain integer product.
_PRODUCT = """const i8* codes, const f32* row_scales, const {T}* x, const i32* outliers,
    const i8* weight, const f32* weight_scales, const {T}* bias, {T}* out, i32 m, i32 n, i32 k"""
_RESULTS = (*FLOATS, "i32")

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
    Family("int8_general", variants("int8_general", _PRODUCT, max_threads=GENERAL_THREADS, T=_RESULTS)),
    Family(
        "int8_stream",
        variants("int8_stream", _PRODUCT, max_threads=STREAM_THREADS, min_blocks=2, T=_RESULTS, tokens=(8, 16))
        + variants("int8_stream", _PRODUCT, max_threads=STREAM_THREADS, T=_RESULTS, tokens=(32,)),
        lowest_arch=80,
    ),
    Family(
        "int8_mma",
        variants("int8_mma", _PRODUCT, max_threads=MMA_THREADS, min_blocks=2, T=_RESULTS),
        lowest_arch=80,
    ),
    Family(
        "int8_wgmma",
        variants(
            "int8_wgmma",
            f"TensorMap codes_map, TensorMap weight_map, TensorMap gathered_map, i32 capacity, {_PRODUCT}",
            max_threads=WGMMA_THREADS,
            T=_RESULTS,
            width=(128, 256),
        )
        + variants(
            "int8_gather",
            "const {T}* x, const i8* weight, const i32* outliers, u32* gathered, i32 m, i32 n, i32 k, i32 capacity",
            max_threads=GATHER_THREADS,
            T=FLOATS,
        ),
        only_arch="90a",
    ),
)
