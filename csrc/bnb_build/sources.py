"""Translation units: a family's source file followed by entry points generated from the kernel table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bnb_core.plugins.cuda.support import Target
from bnb_core.plugins.cuda.table import Family, Kernel, Param, Struct

from .errors import BuildError

KERNELS_FOLDER = Path(__file__).parents[1] / "cuda"

# The name under which a family's sources include its structs and constants.
_TABLE_HEADER = "table.cuh"
_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """One family for one target. `includes` holds the text of every file that `source` reaches."""

    family: Family
    target: Target
    source: str
    includes: dict[str, str]

    def __str__(self) -> str:
        return f"{self.family.name} for {self.target}"

    @property
    def flags(self) -> list[str]:
        flags = ["--std=c++17", f"--gpu-architecture={self.target}", "--ftz=false"]
        return flags if self.target.is_ptx else [*flags, "--ptxas-options=-v"]


def units(families: Iterable[Family], targets: Sequence[Target]) -> list[Unit]:
    found = []
    for family in families:
        includes = {_TABLE_HEADER: _header(family)}
        _gather("common/types.cuh", includes)
        _gather(_file_of(family), includes)
        found += [
            Unit(family, target, _source(family, target), includes)
            for target in targets
            if family.builds_for(target.arch)
        ]
    return found


def _file_of(family: Family) -> str:
    """A family's source, in whichever folder it lies. Files include each other by such paths too."""
    for path in KERNELS_FOLDER.glob(f"*/{family.name}.cu"):
        return path.relative_to(KERNELS_FOLDER).as_posix()
    raise BuildError(f"The kernel table needs {family.name}.cu, which is in no folder of {KERNELS_FOLDER}.")


def _gather(name: str, includes: dict[str, str]) -> None:
    if name in includes:
        return
    try:
        includes[name] = (KERNELS_FOLDER / name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise BuildError(f"A kernel includes {name}, which is not in {KERNELS_FOLDER}.") from None
    for included in _INCLUDE.findall(includes[name]):
        _gather(included, includes)


def _header(family: Family) -> str:
    constants = "".join(f"constexpr int {name} = {value};\n" for name, value in family.constants.items())
    structs = "".join(map(_definition, family.all_structs))
    return (
        f'#pragma once\n#include "common/types.cuh"\nnamespace bnb {{\n{constants}namespace table {{\n{structs}}}\n}}\n'
    )


def _definition(struct: Struct) -> str:
    fields = "".join(f" {each.type} {each.name}{f'[{each.count}]' if each.count else ''};" for each in struct.fields)
    return f"{'template <typename T> ' * struct.is_template}struct {struct.name} {{{fields} }};\n"


def _source(family: Family, target: Target) -> str:
    # A struct that the source derives from the table's may add methods, but no fields.
    passed = {param.struct.name: param.struct for kernel in family.kernels for param in kernel.params if param.struct}
    checks = "".join(f"static_assert(sizeof({name}) == {struct.size});\n" for name, struct in passed.items())
    entries = "".join(_entry(kernel, target) for kernel in family.kernels)
    return f'#include "{_file_of(family)}"\nusing namespace bnb;\n{checks}{entries}'


def _entry(kernel: Kernel, target: Target) -> str:
    declarations = ", ".join(_declaration(param, target) for param in kernel.params)
    arguments = ", ".join(kernel.arguments)
    return (
        f'extern "C" __global__ void __launch_bounds__({kernel.max_threads}, {kernel.min_blocks}) '
        f"{kernel.name}({declarations}) {{ bnb::{kernel.body}({arguments}); }}\n"
    )


def _declaration(param: Param, target: Target) -> str:
    if param.type == "TensorMap":
        return f"const __grid_constant__ TensorMap {param.name}"
    if param.count is None:
        return f"{param.type} {param.name}"
    # Without it, taking the array's address makes every thread copy it to local memory.
    in_place = "__grid_constant__ " if target.number >= 70 else ""
    return f"const {in_place}Array<{param.type}, {param.count}> {param.name}"
