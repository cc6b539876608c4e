"""Seeded, quick settings, and tensors in every layout."""

import math

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from bnb_core.ops.checks import BLOCK_SIZES, FLOATS

quick = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

dtypes = st.sampled_from(FLOATS)
blocksizes = st.sampled_from(BLOCK_SIZES)
quant_types = st.sampled_from(["nf4", "fp4"])
# Any small size, and the round ones that take the fast paths.
sizes = st.integers(1, 140) | st.integers(1, 12).map(lambda n: 32 * n) | st.integers(1, 6).map(lambda n: 128 * n)
batches = st.lists(st.integers(0, 5), max_size=3).map(tuple) | st.tuples(st.integers(1, 300))

_LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every-third": lambda x: torch.stack([x, x + 1, x + 2], -1)[..., 0],
    "columns": lambda x: torch.nn.functional.pad(x, (5, 3), value=math.nan)[..., 5:-3],
    "expanded": lambda x: x[:1].expand(x.shape),
    "odd-offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@st.composite
def tensors(draw, shape, dtype, device, scale=1.0):
    """Normal values whose size changes every few elements, so that taking a neighbour's scale shows."""
    generator, count = torch.Generator().manual_seed(draw(st.integers(0, 999))), math.prod(shape)
    spread = (0.25 + torch.rand(count // 24 + 1, generator=generator)).repeat_interleave(24)[:count]
    values = (torch.randn(count, generator=generator) * spread * scale).view(shape)
    return _LAYOUTS[draw(st.sampled_from(list(_LAYOUTS)))](values.to(dtype).to(device))
