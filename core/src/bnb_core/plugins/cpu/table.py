"""The interface of the CPU library. The build generates "table.h" from it, and the core calls by it.

Every kernel is compiled once for each level, as `i64 bnb_<kernel>_<level>(const Team* team, ...)`. It returns zero, or
the bytes of scratch memory with which to call it again, or -1 if it refuses the contents of an operand.
"""

from ..cuda.table.spec import Param, Struct

# The levels of each architecture, lowest first.
LEVELS = {"x86_64": ("avx2", "avx512"), "aarch64": ("neon",)}

# Each becomes constants such as DTYPE_FLOAT16, numbered from zero.
ENUMS = {
    # The bits of `bnb_features()`: the levels, and the matrix unit that torch's bfloat16 GEMM uses.
    "FEATURE": ("avx2", "avx512", "neon", "amx"),
    "DTYPE": ("float16", "bfloat16", "float32"),
    # What the operands of a 4-bit product are multiplied as: float32, or integers of 16 or 8 bits.
    "FORMAT": ("floats", "words", "bytes"),
    "KERNEL": ("rows", "thin", "tiles"),
    "RULE": ("Adam", "Ademamix", "Momentum", "Rmsprop", "Adagrad", "Lion"),
}
CONSTANTS = {
    "LARGEST_BLOCK": 4096,
    "STATE_BLOCK": 256,
    "CANDIDATES": 16,
    "HALF_BINS": 127,
    "STEP_TASK": 1 << 15,
    "PREPARED_CODEBOOK_BYTES": 28 << 10,
}

TEAM = Struct("Team", "i64 threads, void* torch_parallel_for, void* GOMP_parallel, u8* scratch, i64 scratch_bytes")
SCALES = Struct(
    "Scales",
    "const f32* absmax, const u8* codes, const f32* codebook, const f32* offset, i64 blocks, i32 block_shift, "
    "i32 group_shift",
)
WEIGHT4 = Struct("Weight4", "const u8* packed, const f32* codebook, Scales scales", (SCALES,))
TYPE4 = Struct("Type4", "f32 thresholds[16], i32 codes[16], i32 sign_magnitude")
SEARCH = Struct("Search", "const f32* ratios, const f32* inverses, const u16* errors, f32 largest")
PRODUCT4 = Struct(
    "Product4",
    "Weight4 weight, const void* bias, i64 experts, i64 n, i64 k, i32 dtype, i32 transposed, i32 narrowest, "
    "i32 few_tokens",
    (WEIGHT4,),
)
WEIGHT8 = Struct("Weight8", "const i8* codes, const f32* scales, const void* bias, i64 n, i64 k, i32 dtype")
# A state keeps its beta of itself and takes its gain of the gradient. The factors and eps include Adam's corrections.
STEP = Struct(
    "StepNumbers",
    "i32 rule, f32 betas[3], f32 gains[3], f32 mean_factor, f32 slow_factor, f32 eps, f32 gradient_scale, "
    "f32 coupled_decay, f32 kept, i32 is_first, i32 nesterov, i32 skip_zeros, i32 rounds_at_random",
)
STRUCTS = TEAM, SCALES, WEIGHT4, TYPE4, SEARCH, PRODUCT4, WEIGHT8, STEP

_ROWS = "const i64* rows, i64 count, i64 width, void* out, i32 dtype"
_KERNELS = {
    "quantize_4bit": "const Type4* type, const Search* search, const void* x, i32 dtype, i64 count, i64 blocksize, "
    "u8* packed, f32* absmax",
    "quantize_8bit": "const f32* codebook, const void* x, i32 dtype, i64 count, i64 blocksize, u8* codes, f32* absmax",
    "quantize_rows": "const void* x, i32 dtype, i64 rows, i64 width, f32 threshold, i8* codes, f32* scales, "
    "i64* columns",
    "dequantize_4bit": f"const Weight4* weight, i64 first_row, {_ROWS}",
    "dequantize_8bit": "const u8* codes, const Scales* scales, const f32* codebook, i64 count, void* out, i32 dtype",
    "dequantize_int8": f"const i8* codes, const f32* scales, {_ROWS}",
    "matmul4": "const Product4* product, const void* x, i64 tokens, const i32* starts, void* out",
    "plan_matmul4": "const Product4* product, i64 tokens, i32* kernel, i32* format",
    "int8_product": "const Weight8* weight, const i8* a, const f32* a_scales, i64 m, const void* x, i32 x_dtype, "
    "const i64* columns, i64 outliers, void* out",
    "prepare_codebook": "const f32* codebook, i64 uses, void* prepared",
    "optimizer_step": "const StepNumbers* step, void* param, const void* grad, i32 dtype, i64 count, u8* state1, "
    "f32* absmax1, u8* state2, f32* absmax2, const void* codebook1, const void* codebook2, f32 step_size, "
    "u32 noise_key, f32* squares",
}
KERNELS = {
    name: tuple(map(Param.parse, ["const Team* team", *declarations.split(",")]))
    for name, declarations in _KERNELS.items()
}


def _declaration(param: Param) -> str:
    return f"{param.type} {param.name}{f'[{param.count}]' if param.count else ''}"


def header() -> str:
    """The text of "table.h". A library fits this core only if it was compiled with the same."""
    numbers = {f"{enum}_{name.upper()}": at for enum, names in ENUMS.items() for at, name in enumerate(names)}
    lines = ["#pragma once", '#include "common/types.h"']
    lines += [f"enum {{ {name} = {value} }};" for name, value in (numbers | CONSTANTS).items()]
    for each in STRUCTS:
        lines.append(f"typedef struct {{ {'; '.join(map(_declaration, each.fields))}; }} {each.name};")
        lines.append(f'_Static_assert(sizeof({each.name}) == {each.size}, "Python packs it otherwise");')
    lines += [f"#define PARAMETERS_{name} {', '.join(map(_declaration, params))}" for name, params in KERNELS.items()]
    return "\n".join(lines) + "\n"
