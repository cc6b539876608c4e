"""The products against float64."""

import math

import pytest
import torch

import bnb_core.functional as F
from bnb_core.backends import Backend
from bnb_core.formats.weight8 import Weight8
from bnb_core.ops.checks import FLOATS
from bnb_core.ops.matmul4 import matmul4
from bnb_core.ops.matmul8 import matmul8
from closeness import assert_near

SHAPES = [
    pytest.param(192, 512, id="round"),
    pytest.param(67, 96, id="blocks-cross-rows"),
    pytest.param(33, 77, id="rows-start-mid-byte"),
]


def four_bit(device, *shape, **options):
    """A weight whose scales vary from block to block, so that taking the wrong one shows, and its values."""
    count = math.prod(shape)
    values = torch.randn(count) * torch.rand(count // 32 + 1).repeat_interleave(32)[:count] / shape[-1] ** 0.5
    packed, state = F.quantize_4bit(values.view(shape).to(device), **{"compress_statistics": True, **options})
    dense = torch.empty(shape, device=device)
    Backend().dequantize_4bit(state.weight(packed), dense)
    return state.weight(packed), dense.double()


def shifted(tensor):
    """A copy that starts one element past an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_one_weight_at_every_length(device, n, k, transposed, dtype):
    weight, dense = four_bit(device, n, k, quant_type="nf4")
    dense = dense if transposed else dense.T
    bias = torch.randn(dense.shape[1]).to(device, dtype) / 4
    for leading in (1,), (3,), (), (0,), (2, 9), (70,), (300,), (3,):
        x = torch.randn(*leading, len(dense)).to(device, dtype)
        for each in x, shifted(x):
            y = matmul4(each, weight, bias, transposed)
            assert y.dtype is dtype
            assert_near(y, x.double() @ dense + bias)


@pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
@pytest.mark.parametrize("blocksize", [32, 128, 4096])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_formats(device, quant_type, blocksize, nested):
    weight, dense = four_bit(device, 72, 384, quant_type=quant_type, blocksize=blocksize, compress_statistics=nested)
    for m in 2, 40:
        x = torch.randn(m, 384).to(device, torch.float16)
        assert_near(matmul4(x, weight), x.double() @ dense.T)


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_a_codebook_replaces_the_types_values(device, transposed):
    weight, dense = four_bit(device, 128, 128, quant_type="fp4")
    weight = weight._replace(quant_type="nf4", codebook=2 * F.get_4bit_type("fp4", device))
    for m in 1, 40:
        x = torch.randn(m, 128).to(device, torch.float16)
        assert_near(matmul4(x, weight, None, transposed), 2 * x.double() @ (dense if transposed else dense.T))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("m", [1, 20, 300, 2100])
def test_a_float32_bias_counts_as_if_it_had_been_cast(device, m, dtype):
    (weight, dense), bias = four_bit(device, 64, 1024), torch.randn(64, device=device)
    x, codes = torch.randn(m, 1024).to(device, dtype), Weight8(*F.int8_vectorwise_quant(dense.float())[:2])
    assert torch.equal(matmul4(x, weight, bias), matmul4(x, weight, bias.to(dtype)))
    assert torch.equal(matmul8(x, codes, bias, 3.0)[0], matmul8(x, codes, bias.to(dtype), 3.0)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize(("n", "k"), [(48, 256), (64, 77)])
def test_one_stack_under_every_routing(device, n, k, transposed, dtype):
    weight, dense = four_bit(device, 4, n, k)
    for counts in map(torch.tensor, ([0, 1, 0, 1], [20, 0, 1, 9], [0, 0, 0, 7], [130, 5, 0, 41], [0, 0, 0, 0])):
        experts = torch.arange(4).repeat_interleave(counts)
        x = torch.randn(len(experts), n if transposed else k).to(device, dtype)
        exact = torch.einsum("mnk,mn->mk" if transposed else "mnk,mk->mn", dense[experts], x.double())
        for each in x, shifted(x):
            assert_near(matmul4(each, weight, None, transposed, counts.cumsum(0)[:-1].to(device, torch.int32)), exact)


@pytest.mark.parametrize("m", [3, 40])
def test_a_nan_spoils_only_its_own_row_or_column(device, m):
    weight, _ = four_bit(device, 64, 256, compress_statistics=False)
    x = torch.randn(m, 256).to(device, torch.bfloat16)
    x[1, 7] = weight.scales.absmax[4 * 9 + 2] = math.nan
    spoilt = (torch.arange(m)[:, None] == 1) | (torch.arange(64) == 9)
    assert torch.equal(matmul4(x, weight).isnan().cpu(), spoilt)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_int8_at_every_length(device, n, k, threshold, dtype):
    weight = Weight8(*F.int8_vectorwise_quant(torch.randn(n, k, device=device) / k**0.5)[:2])
    dense, bias = weight.codes.double() * weight.scales[:, None] / 127, torch.randn(n).to(device, dtype) / 4
    for leading in (1,), (3,), (0,), (2, 9), (70,), (300,), (3,):
        x = torch.randn(*leading, k).to(device, dtype)
        x[..., :1, 5] = 20
        x[..., 5] = x[..., 5].half()  # tensor cores round an outlier column to tf32, which holds these exactly
        codes, scales, columns = Backend().quantize_rows(x.view(-1, k), threshold)
        seen = codes.double() * scales[:, None] / 127
        if threshold:
            seen[:, columns] = x.view(-1, k)[:, columns].double()
        state = F.MatmulLtState(CB=weight.codes, SCB=weight.scales)
        y = F.matmul(x, weight.codes, None, state, threshold, bias)
        assert_near(y, (seen @ dense.T + bias).view(*leading, n))
        torch.testing.assert_close(state.idx, columns)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 256), (130, 67, 77), (0, 8, 16), (3, 8, 0)])
def test_the_integer_product_is_exact(device, m, n, k):
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    assert torch.equal(F.int8_linear_matmul(a.to(device), b.to(device)).cpu(), a.int() @ b.int().T)


def test_the_check_finds_a_few_zeroed_outputs():
    exact = torch.randn(2048, 2048, dtype=torch.float64)
    result = exact.bfloat16()
    assert_near(result, exact)
    result[7, :20] = 0
    assert (result - exact).norm() < 4e-3 * exact.norm()
    with pytest.raises(AssertionError, match="outputs are off"):
        assert_near(result, exact)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_int8_is_a_permission_for_one_call_and_keeps_short_gradients_exact(device, n, k, dtype):
    packed, state = F.quantize_nf4(torch.randn(n, k, device=device) / k**0.5)
    dense = F.dequantize_4bit(packed, state).double()
    for m in 1, 20, 130:
        x, v = torch.randn(m, k).to(device, dtype).requires_grad_(), torch.randn(m, n).to(device, dtype)
        y = F.matmul_4bit(x, packed, state, int8=True)
        assert_near(y, x.double() @ dense.T, 1.2e-2)
        assert_near(torch.autograd.grad(y, x, v)[0], v.double() @ dense)
        assert_near(F.matmul_4bit(x, packed, state), x.double() @ dense.T)
