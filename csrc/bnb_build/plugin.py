"""Builds the files of a plugin's package."""

import sys

from bnb_core.plugins.cuda.library import LIBRARY_FILE
from bnb_core.plugins.cuda.manifest import MANIFEST_FILE
from bnb_core.plugins.cuda.support import targets_of
from bnb_core.plugins.cuda.table import FAMILIES

from . import toolkit
from .compiler import compile_units
from .options import Options
from .packing import pack
from .sources import units


def package_files(options: Options) -> dict[str, bytes]:
    """The content of each file, by name."""
    support = options.support
    compiled = compile_units(
        toolkit.find("nvrtc", support.toolkit), units(FAMILIES.values(), targets_of(support.archs))
    )
    manifest, library = pack({(each.unit.family.name, each.unit.target): each.image for each in compiled}, options)
    print(
        f"Packed {sum(len(each.image) for each in compiled) // 1000} kB into {len(library) // 1000} kB "
        f"({options.compressor}, {options.compress_mode})",
        file=sys.stderr,
    )
    return {
        "__init__.py": f'"""CUDA {support.toolkit} kernels for bnb-core."""\n'.encode(),
        MANIFEST_FILE: manifest.dumps(library).encode(),
        LIBRARY_FILE: library,
    }
