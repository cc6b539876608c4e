"""Kernels that take an optimizer step for many parameters at once."""

from .spec import Family, Struct, variants

THREADS = 256
CTAS_PER_MULTIPROCESSOR = 4
# Kernel arguments take at most 4 KB, which bounds these two.
TENSORS_PER_LAUNCH = 480
WORDS_PER_WRITE = 500
# Elements that a CTA takes at a time, and that a warp does, which share an absmax.
CHUNK_SIZE = 65536
BLOCK_SIZE = 256
TYPE_CODES = {"f16": 0, "bf16": 1, "f32": 2}

# `lr_pointer` supersedes `lr` unless it is null. Coupled decay adds to the gradient, and decoupled decay shrinks the
# parameter. gain = 1 - beta and the logarithms come from the host's doubles, since fp32 would lose them near 1.
SETTINGS = Struct(
    "Settings",
    """const f32* lr_pointer, f32 lr, f32 gradient_scale, f32 coupled_decay, f32 decoupled_decay,
    f32 beta1, f32 gain1, f32 log_beta1, f32 beta2, f32 gain2, f32 log_beta2, f32 log_beta3,
    f32 eps, f32 dampening, f32 alpha, f32 t_alpha, f32 t_beta3,
    i32 nesterov, i32 bias_correction, i32 skip_zeros, i32 stochastic, u32 seed""",
)

# One parameter's entry in the table in GPU memory. It starts with the words that change when tensors move: addresses,
# named as in the optimizer's state and 0 for what is absent, and its step less the launch's.
#   end_chunk   the chunks of this row and all before it
#   type        of parameter and gradient, from TYPE_CODES
#   *_layout    where in the table, in words, a strided tensor's layout is; 0 when contiguous. A layout is a size and
#               a stride for each dimension, innermost first, with 0 as the size of the outermost.
#   id          keys the random numbers
ROW = Struct(
    "Row",
    """u64 param, u64 state1, u64 state2, u64 absmax1, u64 absmax2, u64 qmap1, u64 qmap2, u64 unorm_vec,
    u64 steps_on_device, i64 step_offset, i64 n, i32 end_chunk, i32 type, i32 param_layout, i32 grad_layout, u32 id""",
)

FAMILIES = (
    Family(
        "optim",
        variants(
            "optim",
            f"""const u64* table, i32 count, i32 step, f32* partials, const f32* clips,
            u64 grads[{TENSORS_PER_LAUNCH}], *Settings""",
            max_threads=THREADS,
            min_blocks=CTAS_PER_MULTIPROCESSOR,
            structs=(SETTINGS,),
            rule=("Adam", "Ademamix", "Momentum", "Rmsprop", "Adagrad", "Lion"),
            bits=(8, 32),
        )
        + variants("optim_write", f"u64* to, i32 count, u64 words[{WORDS_PER_WRITE}]", max_threads=THREADS)
        + variants("optim_count_step", "const u64* table, i32 count", max_threads=THREADS)
        + variants(
            "optim_clip",
            "const u64* table, const f32* partials, f32* clips, f32 max_unorm, f32 slack, f32 param_norm",
            max_threads=THREADS,
        ),
        constants={"kChunk": CHUNK_SIZE, "kBlock": BLOCK_SIZE}
        | {f"kType{name.title()}": code for name, code in TYPE_CODES.items()},
        structs=(ROW,),
    ),
)
