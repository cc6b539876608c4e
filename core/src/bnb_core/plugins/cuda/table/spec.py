"""The vocabulary of the kernel table."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

FLOATS = ("f16", "bf16", "f32")
HALVES = ("f16", "bf16")

_STRUCT_CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}
_DECLARATION = re.compile(r"(?P<type>.+?) (?P<name>\w+)(\[(?P<count>\d+)\])?")


@dataclass(frozen=True)
class Param:
    """A kernel parameter: a pointer, a scalar, a `TensorMap`, or `count` scalars passed by value as an `Array`."""

    type: str
    name: str
    count: int | None = None

    @classmethod
    def parse(cls, declaration: str) -> Param:
        """Read a declaration such as `const bf16* x`, `i64 n` or `f32 book[16]`."""
        match = _DECLARATION.fullmatch(declaration.strip())
        if match is None:
            raise ValueError(f"{declaration!r} is not a parameter declaration; write it as 'i64 n'")
        return cls(match["type"], match["name"], int(match["count"]) if match["count"] else None)

    @property
    def struct_code(self) -> str:
        """How `struct` packs it in native mode. An array or a tensor map is given as bytes."""
        if self.type == "TensorMap":
            return "0Q128s"
        code = "Q" if self.type.endswith("*") else _STRUCT_CODES[self.type]
        # A zero count aligns the bytes that follow without taking a value.
        return code if self.count is None else f"0{code}{self.count * struct.calcsize(code)}s"


@dataclass(frozen=True)
class Kernel:
    """One entry point. The build generates it as `name(params) { bnb::body(params); }`."""

    name: str
    body: str
    declarations: str
    max_threads: int
    min_blocks: int = 1

    @cached_property
    def params(self) -> tuple[Param, ...]:
        return tuple(Param.parse(declaration) for declaration in self.declarations.split(","))


@dataclass(frozen=True)
class Family:
    """The kernels of `csrc/cuda/*/<name>.cu`, which are compiled, unpacked and loaded together."""

    name: str
    kernels: tuple[Kernel, ...]
    lowest_arch: int = 0
    only_arch: str | None = None

    def builds_for(self, arch: str) -> bool:
        """Whether the family exists for a target such as `80` or `90a`."""
        if self.only_arch is not None:
            return arch == self.only_arch
        return int(arch.rstrip("a")) >= self.lowest_arch


def variants(
    function: str, declarations: str, *, max_threads: int, min_blocks: int = 1, **axes: Iterable[str | int]
) -> tuple[Kernel, ...]:
    """Instantiate a device function for every combination of its template arguments, given in order.

    `variants("copy", "const {T}* x", max_threads=256, T=["f16"], width=[8])` yields the
    kernel `copy_f16_8`, whose body is `copy<f16, 8>`.
    """
    kernels = []
    for values in itertools.product(*axes.values()):
        words = [str(value) for value in values]
        body = f"{function}<{', '.join(words)}>" if words else function
        filled = " ".join(declarations.format(**dict(zip(axes, words, strict=True))).split())
        kernels.append(Kernel("_".join([function, *words]), body, filled, max_threads, min_blocks))
    return tuple(kernels)
