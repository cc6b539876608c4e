"""The quantize and dequantize kernels give the reference's bits."""

import math

import pytest
import torch

from bnb_core.backends.cuda import codec
from bnb_core.backends.reference import blockwise, four_bit
from bnb_core.formats import codebooks
from bnb_core.formats.four_bit_types import FOUR_BIT_TYPES
from bnb_core.formats.scales import NAN_CODE, Scales
from bnb_core.formats.weight4 import Weight4
from bnb_core.ops.checks import BLOCK_SIZES, FLOATS

pytestmark = pytest.mark.gpu

# Long enough for whole spans of every kernel, and odd, for their tails.
LENGTH = 3 * 16384 + 777
BOOKS = {
    "signed": codebooks.create_dynamic_map,
    "unsigned": lambda: codebooks.create_dynamic_map(signed=False),
    "linear": codebooks.create_linear_map,
    "threshold-at-zero": lambda: codebooks.create_linear_map(add_zero=False),
    "fp8": codebooks.create_fp8_map,
    "unsorted": lambda: codebooks.create_dynamic_map()[torch.randperm(256)],
}


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def shifted(tensor, by):
    """A copy whose storage starts `by` elements past an aligned address."""
    return torch.cat([tensor.new_zeros(by), tensor])[by:]


def awkward(dtype):
    x = torch.randn(LENGTH, device="cuda")
    x[:4096] = 0
    x[4096:8192] *= torch.finfo(dtype).tiny / 16
    x[9000], x[13000], x[17000] = math.nan, math.inf, -0.0
    return x.to(dtype)


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("blocksize", BLOCK_SIZES)
@pytest.mark.parametrize("quant_type", FOUR_BIT_TYPES)
def test_four_bit(gpu, quant_type, blocksize, dtype, shift):
    x = shifted(awkward(dtype), shift)
    packed, absmax = codec.quantize_4bit(gpu, x, blocksize, quant_type)
    same((packed, absmax), four_bit.quantize_4bit(x, blocksize, quant_type))

    out, expected = shifted(torch.ones_like(x), shift), torch.empty_like(x)
    codec.dequantize_4bit(gpu, Weight4(shifted(packed, shift), Scales(blocksize, absmax), out.shape, quant_type), out)
    four_bit.decode(Weight4(packed, Scales(blocksize, absmax), x.shape, quant_type), expected)
    same(out, expected)


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("blocksize", BLOCK_SIZES)
def test_eight_bit(gpu, blocksize, dtype, shift):
    x, book = shifted(awkward(dtype), shift), BOOKS["signed"]().cuda()
    codes, absmax = codec.quantize_8bit(gpu, x, book, blocksize)
    same((codes, absmax), blockwise.quantize_8bit(x, book, blocksize))

    out, expected = shifted(torch.ones_like(x), shift), torch.empty_like(x)
    codec.dequantize_8bit(gpu, shifted(codes, shift), Scales(blocksize, absmax), book, out)
    blockwise.dequantize_8bit(codes, Scales(blocksize, absmax), book, expected)
    same(out, expected)


def test_eight_bit_with_nested_scales(gpu):
    x, book = torch.randn(100_003, device="cuda"), BOOKS["signed"]().cuda()
    codes, absmax = codec.quantize_8bit(gpu, x, book, 64)
    nested = codec.quantize_scales(gpu, absmax, book, 256)
    scales = Scales(64, nested.absmax, nested.codes, nested.book, nested.offset)
    out, expected = torch.empty_like(x), torch.empty_like(x)
    codec.dequantize_8bit(gpu, codes, scales, book, out)
    blockwise.dequantize_8bit(codes, scales, book, expected)
    same(out, expected)


def beside(thresholds):
    """Blocks of 64 with absmax 1, holding the floats around every threshold and around its negative."""
    bits = thresholds.cuda().view(torch.int32)[:, None] + torch.arange(-15, 16, device="cuda", dtype=torch.int32)
    values = bits.view(torch.float32).nan_to_num(0).clamp(-1, 1)
    return torch.cat([values, -values, torch.ones_like(values[:, :2])], 1)


@pytest.mark.parametrize("quant_type", FOUR_BIT_TYPES)
def test_four_bit_thresholds(gpu, quant_type):
    x = beside(torch.tensor([0, *FOUR_BIT_TYPES[quant_type].thresholds]))
    same(codec.quantize_4bit(gpu, x, 64, quant_type), four_bit.quantize_4bit(x, 64, quant_type))


@pytest.mark.parametrize("name", BOOKS)
def test_eight_bit_thresholds(gpu, name):
    book = BOOKS[name]().cuda()
    ascending = book.sort().values
    x = beside(torch.cat([(ascending[1:] + ascending[:-1]) / 2, torch.logspace(-40, 0, 4000, device="cuda")]))
    codes, expected = codec.quantize_8bit(gpu, x, book, 64)[0], blockwise.quantize_8bit(x, book, 64)[0]
    # Books may hold zero twice.
    same(book[codes.int()], book[expected.int()])


@pytest.mark.parametrize("dtype", FLOATS)
def test_nested_scales(gpu, dtype):
    x, book = torch.randn(LENGTH, device="cuda", dtype=dtype), BOOKS["signed"]().cuda()
    packed, absmax = codec.quantize_4bit(gpu, x, 32, "nf4")
    nested = codes, second, book, offset = codec.quantize_scales(gpu, absmax, book, 256)
    same(nested, blockwise.quantize_scales(absmax, book, 256, blockwise.quantize_8bit))

    scales, part, expected = Scales(32, second, codes, book, offset), torch.empty_like(x[1000:]), torch.empty_like(x)
    codec.dequantize_4bit(gpu, Weight4(packed, scales, x.shape, "nf4"), part, first=1000)
    four_bit.decode(Weight4(packed, scales, x.shape, "nf4"), expected)
    same(part, expected[1000:])


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nested_scales_that_are_not_finite(gpu, bad, shift):
    # Whole numbers and a count that is a power of two make the mean exact in any order: 8.
    scales, book = torch.full((1 << 16,), 8.0, device="cuda"), BOOKS["signed"]().cuda()
    scales[[5, 40000, -1]], scales[6], scales[300], scales[50000] = bad, 32, 4, 12
    # Beside a scale this far from the mean, these get the code that NaN needs.
    scales[1000], scales[1001], scales[1002], scales[2000] = 8 + 2.0**21, 7, 9, 8 - 2.0**21
    scales = shifted(scales, shift)
    nested = codec.quantize_scales(gpu, scales, book, 256)
    assert nested.offset == 8
    assert blockwise.quantize_8bit(scales - 8, book, 256)[0][1001] == NAN_CODE
    assert torch.equal(nested.book[nested.codes.int()].isnan(), ~scales.isfinite())
    expected = blockwise.quantize_8bit((scales - 8).nan_to_num(0.0, 0.0, 0.0), book, 256)
    same(nested.absmax, expected[1])
    assert (nested.codes != expected[0]).nonzero().flatten().tolist() == [5, 1001, 40000, len(scales) - 1]
