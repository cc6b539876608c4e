"""Quantizing and decoding give the bits of the reference on a CPU, which the golden data ties to bitsandbytes."""

import math

import pytest
import torch

import bnb_core.functional as F
from bnb_core.backends import Backend, using
from bnb_core.ops.checks import FLOATS
from bnb_core.ops.gather import gather_int8, rows_4bit

pytestmark = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def awkward(count, dtype):
    x = torch.randn(count + 1)
    if count > 9000:
        x[:1024], x[5000], x[7000], x[8000] = 0, math.nan, math.inf, -0.0
        x[1024:2048] *= torch.finfo(dtype).tiny / 16
    return x.to(dtype)


def assert_same_bits(work, device, *tensors):
    found = work(*(tensor.to(device) for tensor in tensors))
    with using(Backend(), "cpu"):
        wanted = work(*tensors)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True, check_device=False)
    for one, other in zip(found, wanted, strict=True):
        if isinstance(other, torch.Tensor) and other.is_floating_point():  # that took -0 for 0
            assert torch.equal(one.cpu()[other == 0].signbit(), other[other == 0].signbit())


@pytest.mark.parametrize("count", [0, 1, 33, 20001])
@pytest.mark.parametrize("blocksize", [32, 64, 4096])
@pytest.mark.parametrize("kind", ["nf4", "fp4", "blockwise"])
def test_blocks(device, kind, blocksize, count, dtype):
    def round_trip(x):
        results = []
        for part in x[:-1], x[1:]:  # the second is not aligned
            codes, state = getattr(F, f"quantize_{kind}")(part, blocksize=blocksize)
            results += codes, state.absmax, getattr(F, f"dequantize_{kind}")(codes, state)
        return results

    assert_same_bits(round_trip, device, awkward(count, dtype))


def test_nested_scales(device, dtype):
    def round_trip(x):
        packed, state = F.quantize_nf4(x, compress_statistics=True)
        return *state.scales()[1:5], F.dequantize_4bit(packed, state)

    # Whole scales, and a power of two of them, have the same mean in any order of summing.
    x = torch.rand(1024, 64) - 0.5
    x[:, 3] = torch.randint(1, 100, (1024,))
    assert_same_bits(round_trip, device, x.to(dtype))


@pytest.mark.parametrize("threshold", [0.0, 3.0])
@pytest.mark.parametrize("shape", [(1, 1), (5, 77), (130, 256), (0, 8), (3, 0)], ids=str)
def test_int8_rows(device, shape, threshold, dtype):
    def round_trip(x):
        codes, scales, columns = F.int8_vectorwise_quant(x, threshold)
        return codes, scales, columns, torch.ops.bnb_core.int8_dequantize(codes, scales, dtype)

    assert_same_bits(round_trip, device, torch.randn(shape).to(dtype))


@pytest.mark.parametrize("width", [256, 96, 77])
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
def test_rows_of_a_table(device, width, index_dtype, dtype):
    table, rows = torch.randn(300, width, device=device), torch.randint(300, (2, 5), device=device, dtype=index_dtype)
    packed, state = F.quantize_nf4(table, compress_statistics=True)
    assert torch.equal(rows_4bit(rows, state.weight(packed), dtype), F.dequantize_4bit(packed, state).to(dtype)[rows])
    codes, scales, _ = F.int8_vectorwise_quant(table)
    assert torch.equal(
        gather_int8(rows, codes, scales, dtype), F.int8_vectorwise_dequant(codes, scales).to(dtype)[rows]
    )
