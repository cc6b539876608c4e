"""The search gives the same bits everywhere, and all that reads 4-bit weights takes its negative scales."""

import math

import pytest
import torch

import bnb_core.functional as F
from bnb_core.backends import Backend, using
from bnb_core.formats.four_bit_types import FOUR_BIT_TYPES
from bnb_core.ops.checks import FLOATS
from bnb_core.ops.gather import rows_4bit
from bnb_core.ops.matmul4 import matmul4
from closeness import assert_near

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
both_nestings = pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])


@every_dtype
@pytest.mark.parametrize("count", [0, 1, 33, 50001])
@pytest.mark.parametrize("blocksize", [32, 64, 128, 512, 4096])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_the_bits_are_the_references(device, quant_type, blocksize, count, dtype):
    x = torch.randn(count + 1)
    if count > 9000:
        x[:1024], x[5000], x[9000], x[13000] = 0, math.nan, math.inf, -0.0
        x[1024:2048] *= torch.finfo(dtype).tiny / 16
        x[17000:17500] *= torch.finfo(dtype).max / 5
        x[20480:28672] = 0.8615  # the largest errors, in every element of whole blocks
        x[20480:28672:32] = 1

    def search(x):
        found = (F.search_4bit(part, blocksize=blocksize, quant_type=quant_type) for part in (x[:-1], x[1:]))
        return [(packed, state.absmax) for packed, state in found]

    found = search(x.to(device, dtype))
    with using(Backend(), "cpu"):
        torch.testing.assert_close(found, search(x.to(dtype)), rtol=0, atol=0, equal_nan=True, check_device=False)


def signed(device, nested, *shape):
    """A searched weight, and its values by the definition of the format."""
    packed, state = F.search_4bit(torch.randn(shape, device=device) / shape[-1] ** 0.5, compress_statistics=nested)
    scales = state.scales().plain()
    assert 0.3 < (scales < 0).float().mean() < 0.7
    codes = torch.cat([packed >> 4, packed & 15], 1).flatten().long()[: math.prod(shape)]
    values = torch.tensor(FOUR_BIT_TYPES["nf4"].values, device=device)[codes]
    return packed, state, (values * scales.repeat_interleave(64)[: len(values)]).view(shape)


@every_dtype
@both_nestings
@pytest.mark.parametrize("width", [256, 77])
def test_decoding_negative_scales(device, width, nested, dtype):
    packed, state, dense = signed(device, nested, 300, width)
    state.dtype, rows = dtype, torch.randint(300, (2, 5), device=device)
    assert torch.equal(F.dequantize_4bit(packed, state), dense.to(dtype))
    assert torch.equal(rows_4bit(rows, state.weight(packed), dtype), dense.to(dtype)[rows])


@every_dtype
@both_nestings
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize(("n", "k"), [(256, 512), (67, 96)])
def test_products_with_negative_scales(device, n, k, transposed, nested, dtype):
    packed, state, dense = signed(device, nested, n, k)
    dense = dense.double() if transposed else dense.double().T
    for m in 1, 3, 16, 40, 130, 600, 2100:
        x = torch.randn(m, len(dense)).to(device, dtype)
        assert_near(matmul4(x, state.weight(packed), None, transposed), x.double() @ dense)


@both_nestings
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_experts_with_negative_scales(device, transposed, nested):
    packed, state, dense = signed(device, nested, 4, 128, 256)
    for counts in map(torch.tensor, ([0, 1, 0, 1], [130, 5, 0, 41])):
        experts = torch.arange(4).repeat_interleave(counts)
        x = torch.randn(len(experts), 128 if transposed else 256).to(device, torch.bfloat16)
        y = matmul4(x, state.weight(packed), None, transposed, counts.cumsum(0)[:-1].to(device, torch.int32))
        assert_near(y, torch.einsum("mnk,mn->mk" if transposed else "mnk,mk->mn", dense[experts].double(), x.double()))
