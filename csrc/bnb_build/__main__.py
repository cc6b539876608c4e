"""Compile kernel families, and show what each kernel uses and where its cubin is."""

import argparse
import re
import sys
from pathlib import Path

from bnb_core.plugins.cuda.support import Target
from bnb_core.plugins.cuda.table import FAMILIES

from . import toolkit
from .compiler import Compiled, compile_units
from .errors import BuildError
from .sources import units

_USAGE = re.compile(
    r"Function properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads\n"
    r".*Used (\d+) registers(?:.*?(\d+) bytes smem)?"
)
_ROUTINE = re.compile(r"Compiling entry|Function properties|bytes stack frame|Used \d+ reg|bytes gmem|Compile time")
_ROW = "  {:<48}{:>10}{:>8}{:>14}{:>13}{:>8}"


def _report(compiled: Compiled) -> None:
    print(f"{compiled.unit}: {len(compiled.image)} bytes, {compiled.path}")
    print(_ROW.format("kernel", "registers", "stack", "spill stores", "spill loads", "shared"))
    for name, stack, stores, loads, registers, shared in sorted(_USAGE.findall(compiled.log)):
        print(_ROW.format(name, registers, stack, stores, loads, shared or 0))
    for line in compiled.log.splitlines():
        if line.strip() and not _ROUTINE.search(line):
            print(f"  {line}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bnb_build", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"default: all of {', '.join(FAMILIES)}")
    parser.add_argument("--arch", required=True, help="targets, such as 90a or 75,80,120")
    parser.add_argument("--toolkit-dir", type=Path, help="where pip installed NVRTC (default: this environment)")
    args = parser.parse_args()
    if unknown := set(args.families) - FAMILIES.keys():
        parser.error(f"no family {min(unknown)!r}; the table has {', '.join(FAMILIES)}")
    if not re.fullmatch(r"\d+a?(,\d+a?)*", args.arch):
        parser.error(f"--arch is {args.arch!r}; write it as 90a or 75,80,120")
    try:
        wanted = units([FAMILIES[name] for name in args.families or FAMILIES], [*map(Target, args.arch.split(","))])
        for compiled in compile_units(toolkit.find("nvrtc", None, args.toolkit_dir), wanted):
            _report(compiled)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
