"""How a GPU's tensor cores and memory compare with those of the H100, on which the model of times was fitted.

The rest of a multiprocessor does about as much in a clock cycle on every architecture.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    """What one multiprocessor does in a clock cycle."""

    mma: float  # 16-bit multiply-adds into float32 by mma.sync, which the portable kernels use
    gemm: float  # the same by the best instruction, which torch's GEMM uses
    memory: float  # bytes of DRAM


# By compute capability, from the data sheet of a common card. Only Hopper's `mma` is a measurement.
_RATES = {
    75: Rates(512, 512, 5.0),  # T4
    80: Rates(1024, 1024, 12.7),  # A100
    86: Rates(256, 256, 6.7),  # RTX 3090
    89: Rates(256, 256, 3.1),  # RTX 4090
    90: Rates(1280, 2048, 14.5),  # H100
    100: Rates(1280, 4096, 28.0),  # B200, taking mma.sync to be as fast as on Hopper
    120: Rates(256, 256, 4.4),  # RTX 5090
}


def slowness(capability: int) -> Rates:
    """The H100's rates over those of an architecture, or of the nearest older one in the table."""
    rates = _RATES[max((each for each in _RATES if each <= capability), default=min(_RATES))]
    return Rates._make(fitted / rate for fitted, rate in zip(_RATES[90], rates, strict=True))
