"""The vocabulary of the kernel table."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

FLOATS = ("f16", "bf16", "f32")
HALVES = ("f16", "bf16")

_STRUCT_CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}
_DECLARATION = re.compile(r"(?P<type>.+?) (?P<name>\w+)(\[(?P<count>\d+)\])?")
_SPREAD = re.compile(r"\*(?P<name>\w+)(<(?P<T>\w+)>)?")
_TYPE_PARAMETER = re.compile(r"\bT\b")


@dataclass(frozen=True)
class Param:
    """A kernel's parameter or a struct's field: a pointer, a scalar, `count` scalars, a `TensorMap` or a `Struct`."""

    type: str
    name: str
    count: int | None = None
    struct: Struct | None = None

    @classmethod
    def parse(cls, declaration: str, structs: Iterable[Struct] = ()) -> Param:
        """Read a declaration such as `const bf16* x`, `i64 n`, `f32 codebook[16]` or `Scales scales`."""
        match = _DECLARATION.fullmatch(declaration.strip())
        if match is None:
            raise ValueError(f"{declaration!r} is not a parameter declaration; write it as 'i64 n'")
        kind = match["type"]
        found = next((each for each in structs if each.name == kind), None)
        if not (found or kind.endswith("*") or kind == "TensorMap" or kind in _STRUCT_CODES):
            raise ValueError(f"{declaration!r} has an unknown type. If it is a Struct, list it in `structs`")
        return cls(kind, match["name"], int(match["count"]) if match["count"] else None, found)

    @property
    def aligner(self) -> str:
        """The `struct` code that aligns it without taking a value."""
        if self.struct:
            return self.struct.aligner
        return f"0{_STRUCT_CODES.get(self.type, 'Q')}"

    @cached_property
    def struct_code(self) -> str:
        """How `struct` packs it in native mode. An array, a struct or a tensor map is given as bytes."""
        if self.type == "TensorMap":
            return "0Q128s"
        code = f"{self.struct.size}s" if self.struct else _STRUCT_CODES.get(self.type, "Q")
        if self.count is None and not self.struct:
            return code
        return f"{self.aligner}{(self.count or 1) * struct.calcsize(code)}s"


def check_names(owner: str, params: Sequence[Param], names: Iterable[str]) -> None:
    """Raise unless `names` are those of all the `params`, in any order."""
    wanted, given = {param.name for param in params}, set(names)
    if wanted != given:
        raise TypeError(f"{owner} lacks {sorted(wanted - given)} and has no place for {sorted(given - wanted)}")


@dataclass(frozen=True)
class Struct:
    """A struct that Python packs and kernels read. `structs` are those among its fields.

    The build declares it as `bnb::table::name`, a template if its fields mention `T`. The kernels' source then
    defines `bnb::name`, by `using` it or by deriving from it to add methods.
    """

    name: str
    declarations: str
    structs: tuple[Struct, ...] = ()

    @cached_property
    def fields(self) -> tuple[Param, ...]:
        return tuple(Param.parse(declaration, self.structs) for declaration in self.declarations.split(","))

    @property
    def is_template(self) -> bool:
        return any(_TYPE_PARAMETER.search(each.type) for each in self.fields)

    @cached_property
    def aligner(self) -> str:
        return max((each.aligner for each in self.fields), key=lambda aligner: struct.calcsize(aligner[1:]))

    @cached_property
    def format(self) -> str:
        """For the `struct` module."""
        return "@" + "".join(each.struct_code for each in self.fields) + self.aligner

    @property
    def size(self) -> int:
        return struct.calcsize(self.format)

    def pack(self, **values: float | bytes) -> bytes:
        """Pointers are integers, 0 for none. Arrays and structs are bytes."""
        check_names(self.name, self.fields, values)
        return struct.pack(self.format, *[values[each.name] for each in self.fields])

    def packer(self, *names: str) -> Callable[..., bytes]:
        """A quicker `pack`, which takes the values of `names` by position. These must be the fields, in order."""
        if list(names) != (fields := [each.name for each in self.fields]):
            raise TypeError(f"The fields of {self.name} are {fields}, not {list(names)}")
        return struct.Struct(self.format).pack

    def unpack(self, data: bytes) -> dict[str, float | bytes]:
        return {each.name: value for each, value in zip(self.fields, struct.unpack(self.format, data), strict=True)}


@cache
def _parse(declarations: str, structs: tuple[Struct, ...]) -> list[tuple[str, list[Param]]]:
    """Each argument of a kernel's body, with its parameters. Many variants share them."""
    parts = []
    for declaration in map(str.strip, declarations.split(",")):
        if spread := _SPREAD.fullmatch(declaration):
            (whole,) = (each for each in structs if each.name == spread["name"])
            params = [
                Param(_TYPE_PARAMETER.sub(spread["T"] or "T", each.type), each.name, each.count, each.struct)
                for each in whole.fields
            ]
            parts.append((f"{declaration[1:]}{{{', '.join(param.name for param in params)}}}", params))
        else:
            param = Param.parse(declaration, structs)
            parts.append((param.name, [param]))
    return parts


@dataclass(frozen=True)
class Kernel:
    """One entry point. The build generates it as `name(params) { bnb::body(arguments); }`.

    A declaration `*Product<f16>` spreads a struct: each field is a parameter of its own, which a launch can bind or
    leave open, and the body gets them together.
    """

    name: str
    body: str
    declarations: str
    max_threads: int
    min_blocks: int = 1
    structs: tuple[Struct, ...] = ()

    @cached_property
    def params(self) -> tuple[Param, ...]:
        return tuple(param for _, params in _parse(self.declarations, self.structs) for param in params)

    @property
    def arguments(self) -> list[str]:
        """What the body is called with, in C++."""
        return [argument for argument, _ in _parse(self.declarations, self.structs)]


@dataclass(frozen=True)
class Family:
    """The kernels of `csrc/cuda/*/<name>.cu`, which are compiled, unpacked and loaded together.

    Its sources find `constants`, `structs` and the structs of its kernels in "table.cuh", which the build generates.
    """

    name: str
    kernels: tuple[Kernel, ...]
    lowest_arch: int = 0
    only_arch: str | None = None
    constants: Mapping[str, int] = field(default_factory=dict, hash=False)
    structs: tuple[Struct, ...] = ()

    @cached_property
    def all_structs(self) -> list[Struct]:
        """Each comes after those that it contains."""
        found: dict[str, Struct] = {}

        def visit(structs: Iterable[Struct]) -> None:
            for each in structs:
                if each.name not in found:
                    visit(each.structs)
                    found[each.name] = each

        visit(itertools.chain(self.structs, *(kernel.structs for kernel in self.kernels)))
        return list(found.values())

    def builds_for(self, arch: str) -> bool:
        """Whether the family exists for a target such as `80` or `90a`."""
        if self.only_arch is not None:
            return arch == self.only_arch
        return int(arch.rstrip("a")) >= self.lowest_arch


def variants(
    function: str,
    declarations: str,
    *,
    max_threads: int,
    min_blocks: int = 1,
    structs: tuple[Struct, ...] = (),
    **axes: Iterable[str | int],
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
        kernels.append(Kernel("_".join([function, *words]), body, filled, max_threads, min_blocks, structs))
    return tuple(kernels)
