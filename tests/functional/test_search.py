"""What the search for scales gains, and what it must leave alone."""

import math

import pytest
import torch

import bnb_core.functional as F
from bnb_core.formats.scale_search import CANDIDATES, HALF_BINS, candidates


def errors(x, quantize, **options):
    return (F.dequantize_4bit(*quantize(x, **options)) - x).square().view(-1, 64).sum(1)


@pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
@pytest.mark.parametrize(("quant_type", "most"), [("nf4", 0.85), ("fp4", 0.87)])
def test_it_cuts_the_squared_error(device, quant_type, most, nested):
    x, options = torch.randn(512, 512, device=device), {"quant_type": quant_type, "compress_statistics": nested}
    searched, nearest = errors(x, F.search_4bit, **options), errors(x, F.quantize_4bit, **options)
    assert searched.sum() < most * nearest.sum()
    assert (searched / nearest).max() < 1.15


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_values_that_fit_the_format_are_kept(device, quant_type):
    x = F.dequantize_4bit(*F.quantize_4bit(torch.randn(64, 256, device=device), quant_type=quant_type))
    for each in x, -x:
        assert not errors(each, F.search_4bit, quant_type=quant_type).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_largest_values_stay_finite(device, dtype):
    x = ((torch.rand(64, 64, device=device) * 2 - 1) * torch.finfo(dtype).max).to(dtype)
    assert F.dequantize_4bit(*F.search_4bit(x)).isfinite().all()


@pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
def test_a_nan_spoils_only_its_block(device, nested):
    x = torch.randn(300, 64, device=device)
    x[7, 3] = math.nan
    spoilt = F.dequantize_4bit(*F.search_4bit(x, compress_statistics=nested)).isnan().any(1)
    assert spoilt.nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_the_table_is_as_kernels_need_it(quant_type):
    ratios, _, table = candidates(quant_type)
    assert table.shape == (2 * HALF_BINS + 1, CANDIDATES)
    assert table.max() < 1024
    assert ratios[0] == 1
