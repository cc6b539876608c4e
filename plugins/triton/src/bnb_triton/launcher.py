"""Compiles kernels and launches them.

Triton's own launcher works out a specialization at every call, which outlasts a small kernel, and compiles again for
any integer that is 1 or a multiple of 16. Here a variant depends only on its constants, on the dtype and alignment of
each tensor, and on whether each `Size` and `Width` is a multiple of 16.
"""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource

from bnb_core.plugins.errors import Cause, Unusable

from .kernels.words import nothing

Grid = tuple[int, int, int]
# It takes a grid, and the arguments that come before the constants, with an address for each tensor.
Launch = Callable[..., None]

_POINTERS = {
    torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16",
    torch.uint8: "*u8", torch.int8: "*i8", torch.int32: "*i32", torch.int64: "*i64",
}  # fmt: skip
# By the annotations in `kernels/types.py`.
_SCALARS = {"Int": "i32", "Width": "i32", "Long": "i64", "Size": "i64", "Float": "fp32"}
_SPECIALIZED = "Width", "Size"
# Triton passes on only the driver's words. Intel's may be just the number of ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY.
_OUT_OF_MEMORY = re.compile("out of memory|OUT_OF_DEVICE_MEMORY|0x70000003")


class CannotCompile(Unusable):
    """Triton could not compile or load a kernel, so it has not been launched."""

    def __init__(self, reason: str) -> None:
        super().__init__(Cause.NO_CODE, reason)


def _failure(what: str, error: Exception) -> str:
    return f"Triton {triton.__version__} cannot {what} ({type(error).__name__}: {str(error).strip()})"


def signature(kernel: Any, arguments: Sequence[Any]) -> dict[str, Any]:
    """Triton's type of each parameter."""
    kinds = kernel.fn.__annotations__
    types: dict[str, Any] = dict.fromkeys(kernel.arg_names, "constexpr")
    for name, value in zip(kernel.arg_names, arguments, strict=False):
        if isinstance(value, Tensor):
            types[name] = _POINTERS[value.dtype]
        elif isinstance(value, tuple):
            types[name] = ("u64",) * len(value)
        elif value is not None:
            types[name] = _SCALARS[kinds[name]]
    return types


def source(kernel: Any, arguments: Sequence[Any], constants: dict[str, Any]) -> tuple[ASTSource, dict[str, Any]]:
    """A variant, and its options, which are those `constants` that the kernel does not name."""
    types = signature(kernel, arguments)
    given = dict(zip(types, arguments, strict=False)) | constants
    fixed = {name: given[name] for name, kind in types.items() if kind == "constexpr"}
    hints = {
        (place,): [["tt.divisibility", 16]]
        for place, (each, is_specialized) in enumerate(zip(arguments, _specialized(kernel.fn), strict=False))
        if (each.data_ptr() % 16 == 0 if isinstance(each, Tensor) else is_specialized and each % 16 == 0)
    }
    options = {name: value for name, value in constants.items() if name not in types}
    return ASTSource(kernel, types, fixed, hints), {"enable_fp_fusion": True} | options


@functools.cache
def _specialized(function: Any) -> list[bool]:
    return [kind in _SPECIALIZED for kind in function.__annotations__.values()]


def addresses(arguments: Sequence[Any]) -> list[Any]:
    return [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]


class Launcher:
    """Launches on the current stream of one device. `target` is Triton's description of it."""

    def __init__(self, device: torch.device, target: Any, multiprocessors: int = 1) -> None:
        self.device, self.target, self.multiprocessors = device, target, multiprocessors
        # Only NVIDIA's matrix units take 8 columns.
        self.fewest_tokens = 8 if target.backend == "cuda" and not triton.__version__.startswith("3.4.") else 16
        # AMD's GPUs have 64 kB of shared memory for a program, and prefetch through registers.
        self.stages = 2 if target.backend == "hip" else 3
        # With fewer than 256 threads, the tiles of a product would overflow the registers of AMD's GPUs.
        self.warps = 256 // target.warp_size if target.backend == "hip" else 4
        self._variants: dict[tuple[Any, ...], Launch | str] = {}
        self._used: set[str] | None = None

    @classmethod
    def on(cls, device: torch.device) -> "Launcher":
        """Raises `CannotCompile` unless Triton can build and load a kernel for this GPU."""
        try:
            api = getattr(torch, device.type)
            with api.device(device):
                target = triton.runtime.driver.active.get_current_target()
                device = torch.device(device.type, api.current_device())
            count = "gpu_subslice_count" if device.type == "xpu" else "multi_processor_count"
            launch = cls(device, target, getattr(api.get_device_properties(device), count))
        except Exception as error:
            raise CannotCompile(_failure("start its driver", error)) from error
        launch.bind(nothing)
        return launch

    def recording(self, used: set[str], multiprocessors: int) -> "Launcher":
        """The same, but it adds the name of every kernel that is asked for to `used`."""
        recorder = copy.copy(self)
        recorder._used, recorder.multiprocessors = used, multiprocessors
        return recorder

    def __call__(self, kernel: Any, grid: Grid, *arguments: Any, **constants: Any) -> None:
        if all(grid):
            self.bind(kernel, *arguments, **constants)(grid, *addresses(arguments))

    def bind(self, kernel: Any, *arguments: Any, **constants: Any) -> Launch:
        """The variant for arguments like these. Raises `CannotCompile`, and does not try that variant again.

        A lack of memory raises torch's `OutOfMemoryError` instead, and is not remembered.
        """
        forms = [
            (each.dtype, each.data_ptr() % 16 == 0)
            if isinstance(each, Tensor)
            else (each % 16 == 0 if is_specialized else each is None)
            for each, is_specialized in zip(arguments, _specialized(kernel.fn), strict=False)
        ]
        if self._used is not None:
            self._used.add(kernel.fn.__name__)
        key = kernel.fn, *forms, *constants.items()
        if (found := self._variants.get(key)) is None:
            try:
                found = self._load(kernel, arguments, constants)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's passes, its C compiler and the driver each raise their own kind
                found = _failure(f"build the kernel {kernel.fn.__name__!r}", error)
            self._variants[key] = found
        if isinstance(found, str):
            raise CannotCompile(found)
        return found

    def _load(self, kernel: Any, arguments: Sequence[Any], constants: dict[str, Any]) -> Launch:
        variant, options = source(kernel, arguments, constants)
        index, api, stream = self.device.index, getattr(torch, self.device.type), self.stream
        with api.device(index):
            compiled = triton.compile(variant, self.target, options)
            self._hand_to_driver(compiled, kernel.fn.__name__)
        rest = [constants[name] for name in kernel.arg_names[len(arguments) :]]

        def launch(grid: Grid, *arguments: Any) -> None:
            if api.current_device() != index:
                with api.device(index):
                    return launch(grid, *arguments)
            compiled[grid](*arguments, *rest, stream=stream())

        return launch

    def _hand_to_driver(self, compiled: Any, name: str, has_freed: bool = False) -> None:
        """The driver cannot use what torch's allocator has cached. Freeing that would spoil a graph capture."""
        try:
            compiled[1, 1, 1]  # loads it
        except RuntimeError as error:
            if not _OUT_OF_MEMORY.search(str(error)):
                raise
            if has_freed or self.is_capturing():
                # Callers that retry with a smaller batch look for this class and torch's first words.
                kind = "XPU" if self.device.type == "xpu" else self.target.backend.upper()
                failed = _failure(f"load the kernel {name!r}", error)
                raise torch.cuda.OutOfMemoryError(
                    f"{kind} out of memory. {failed}. Free some GPU memory, and try again."
                ) from error
            getattr(torch, self.device.type).empty_cache()
            self._hand_to_driver(compiled, name, has_freed=True)

    def stream(self) -> Any:
        return triton.runtime.driver.active.get_current_stream(self.device.index)

    def is_capturing(self) -> bool:
        """Whether work is being recorded into a graph instead of run."""
        # torch has graphs for Intel's GPUs only from 2.11 on.
        return bool(getattr(getattr(torch, self.device.type), "is_current_stream_capturing", bool)())
