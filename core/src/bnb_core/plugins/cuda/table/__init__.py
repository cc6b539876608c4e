"""The kernel table: the one list of kernels, which drives both compilation and look-up."""

from . import codec, decoding, gather, int8, matmul4, matmul4_large, optim, rotated, scale_search
from .spec import Family, Kernel, Param, Struct

__all__ = ["FAMILIES", "KERNELS", "Family", "Kernel", "Param", "Struct"]

FAMILIES: dict[str, Family] = {
    family.name: family
    for module in (codec, decoding, gather, int8, matmul4, matmul4_large, optim, rotated, scale_search)
    for family in module.FAMILIES
}
KERNELS: dict[str, tuple[Family, Kernel]] = {
    kernel.name: (family, kernel) for family in FAMILIES.values() for kernel in family.kernels
}
