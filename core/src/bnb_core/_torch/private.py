"""Quicker ways to do what torch's public API does. Each has a fallback, and a test that it is not taken."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])

# Without this, reading any attribute of a quantized weight runs its `__torch_function__`, for microseconds each.
plain_tensors: Callable[[], AbstractContextManager[object]] = getattr(
    torch._C, "DisableTorchFunctionSubclass", nullcontext
)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# Inductor's way to allocate on the current GPU, which skips the dispatcher. It takes tuples of sizes and strides.
empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# The product of int8 matrices. Before torch 2.6 it could saturate, and without AVX-512 it is slower than in floats.
int_mm: Callable[[Tensor, Tensor], Tensor] | None = None
if torch.__version__ >= "2.6" and torch.backends.cpu.get_cpu_capability() == "AVX512":
    int_mm = getattr(torch, "_int_mm", None)


def new_parameter(kind: type[T], data: Tensor, requires_grad: bool) -> T:
    """`data` as a leaf of a subclass of Parameter, made as Parameter makes its own."""
    if hasattr(Tensor, "_make_subclass"):
        return Tensor._make_subclass(kind, data, requires_grad)
    return cast(T, data.as_subclass(kind).requires_grad_(requires_grad))


def untraced(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler or adding time to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        vars(function)["_torchdynamo_disable"] = True
        return function

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return cast(F, call)
