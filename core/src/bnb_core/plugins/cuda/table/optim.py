"""Kernels that take an optimizer step for many parameters at once."""

from .spec import Family, variants

THREADS = 256
CTAS_PER_MULTIPROCESSOR = 4
# Kernel arguments take at most 4 KB, which bounds these two.
TENSORS_PER_LAUNCH = 480
WORDS_PER_WRITE = 500

# The fields of `Settings` in optim_rules.cuh.
SETTINGS = """const f32* lr_pointer, f32 lr, f32 gradient_scale, f32 coupled_decay, f32 decoupled_decay,
    f32 beta1, f32 gain1, f32 log_beta1, f32 beta2, f32 gain2, f32 log_beta2, f32 log_beta3,
    f32 eps, f32 dampening, f32 alpha, f32 t_alpha, f32 t_beta3,
    i32 nesterov, i32 bias_correction, i32 skip_zeros, i32 stochastic, u32 seed"""

FAMILIES = (
    Family(
        "optim",
        variants(
            "optim",
            f"""const u64* table, i32 count, i32 chunk_size, i32 step, const f32* book1, const f32* book2,
            f32* partials, const f32* clips, u64 grads[{TENSORS_PER_LAUNCH}], {SETTINGS}""",
            max_threads=THREADS,
            min_blocks=CTAS_PER_MULTIPROCESSOR,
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
    ),
)
