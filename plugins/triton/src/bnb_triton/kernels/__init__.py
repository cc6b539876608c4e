"""The kernels, in portable Triton: no inline assembly, no atomics, and nothing that depends on the size of a warp."""
