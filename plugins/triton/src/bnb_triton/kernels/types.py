"""What kernels annotate their arguments with. The launcher reads these names, and every argument needs one."""

import triton.language as tl

Int = tl.int32
Long = tl.int64
Float = tl.float32
# A multiple of 16 gets a variant of its own, with wider loads and stores.
Width = tl.int32
Size = tl.int64
# A tensor, or None.
Pointer = tl.tensor
# A tuple of 64-bit words.
Words = tl.tuple
