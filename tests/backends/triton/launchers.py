"""Launchers that need no GPU. Their tensors are on the CPU."""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from bnb_triton.launcher import Launcher, signature, source


class _OnTheCpu(Launcher):
    def __init__(self, target):
        super().__init__(torch.device("cpu"), target)

    def stream(self):
        return 0


class Compiling(_OnTheCpu):
    """Compiles for a target and runs nothing. `compiled` has every variant."""

    def __init__(self, *target):
        super().__init__(GPUTarget(*target))
        self.compiled = []

    def _load(self, kernel, arguments, constants):
        variant, options = source(kernel, arguments, constants)
        self.compiled.append(triton.compile(variant, self.target, options))
        return lambda *arguments: None


def _typed(value, kind):
    if kind == "constexpr":
        return value
    if isinstance(kind, tuple):
        return tuple(map(_typed, value, kind))
    stored = np.uint64 if kind[0] in "*u" else {"i32": np.int32, "i64": np.int64, "fp32": np.float32}[kind]
    dtype = tl.dtype(kind.lstrip("*").replace("i", "int").replace("u", "uint"))
    dtype = tl.pointer_type(dtype) if kind[0] == "*" else dtype
    return tl.tensor(interpreter.TensorHandle(np.array([value], stored), dtype), dtype)


class Interpreting(_OnTheCpu):
    """Runs kernels by Triton's interpreter, with the types that the compiler would be given."""

    def __init__(self):
        super().__init__(GPUTarget("hip", "gfx942", 64))

    def _load(self, kernel, arguments, constants):
        kinds = signature(kernel, arguments).values()

        def launch(grid, *arguments):
            with np.errstate(all="ignore"):
                kernel[grid](*map(_typed, arguments, kinds), **constants)

        return launch


class Broken(_OnTheCpu):
    def __init__(self):
        super().__init__(GPUTarget("hip", "gfx942", 64))

    def _load(self, kernel, arguments, constants):
        raise RuntimeError("out of registers")
