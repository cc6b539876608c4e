"""The 4-bit product on int8 tensor cores: each step against the reference, and the whole against float64."""

import math

import pytest
import torch

import bnb_core.functional as F
from backends.conformance.conftest import SERVED
from backends.conformance.test_products import four_bit, shifted
from bnb_core.backends import Backend
from bnb_core.formats.rotation import LowRank
from bnb_core.ops.checks import FLOATS
from bnb_core.ops.matmul4 import matmul4
from closeness import assert_near

ROWS = 1024
# Rounding two normally distributed operands costs about 1.1%.
ERROR = 1.6e-2


@pytest.fixture(params=[each for each in SERVED if each.values[0][0] in ("reference", "cuda")])
def served(request):
    return request.param


@pytest.fixture
def device(served, backend):
    if not backend.rotates(ROWS, four_bit(served[1], 64, 64)[0]):
        pytest.skip("this GPU keeps the exact product")
    return served[1]


def assert_same_codes(found, wanted, most_changed):
    """Kernels round their operands to 16 bits, which tips a few values over to the next code."""
    torch.testing.assert_close(found.scales, wanted.scales, rtol=most_changed / 25, atol=0)
    changes = found.codes[:, : wanted.codes.shape[1]].int() - wanted.codes.int()
    assert changes.abs().max() <= 1
    assert changes.ne(0).float().mean() <= most_changed


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("k", [64, 576, 2048 + 64, 65536])
def test_the_input_is_rounded_as_by_the_reference(backend, device, k, dtype):
    x = (torch.randn(5, k) * torch.tensor([[1e-3], [1], [0], [50], [9000]])).to(device, torch.bfloat16).to(dtype)
    for each in x, shifted(x):
        found = backend.rotate_input(each)
        assert_same_codes(found, Backend().rotate_input(x), 4e-3)
        assert not found.codes[:, k:].any()


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize(
    ("n", "k", "options"),
    [
        (64, 64, {"quant_type": "nf4"}),
        (192, 2048 + 320, {"quant_type": "nf4", "blocksize": 128}),
        (1600, 320, {"quant_type": "fp4", "compress_statistics": False}),
        (128, 576, {"quant_type": "nf4", "blocksize": 4096}),
    ],
)
def test_the_weight_is_rounded_as_by_the_reference(backend, device, n, k, options, transposed):
    weight, _ = four_bit(device, n, k, **options)
    assert_same_codes(backend.rotate_4bit(weight, transposed), Backend().rotate_4bit(weight, transposed), 4e-2)


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_a_huge_value_and_a_block_of_zeros_leave_their_neighbours_alone(backend, device, transposed):
    values = torch.randn(128, 128, device=device)
    values[3, 70], values[9, :64] = 1e5, 0
    packed, state = F.quantize_nf4(values)
    state.absmax[2 * 9] = 1e5
    weight = state.weight(packed)
    assert_same_codes(backend.rotate_4bit(weight, transposed), Backend().rotate_4bit(weight, transposed), 4e-2)


@pytest.mark.parametrize("size", [0.0, 1e-15, -1.0, 1e20])
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_scales_of_any_size_and_sign(device, transposed, size):
    weight, dense = four_bit(device, 128, 128, compress_statistics=False)
    weight.scales.absmax.mul_(size)
    x = torch.randn(ROWS, 128).to(device, torch.bfloat16)
    assert_near(
        matmul4(x, weight, None, transposed, int8=True), size * x.double() @ (dense if transposed else dense.T), ERROR
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(ROWS, 64, 192), (ROWS + 131, 1088, 320), (ROWS + 2, 256, 1280)])
def test_the_product_and_its_gradients(device, m, n, k, dtype):
    packed, state = F.quantize_nf4(torch.randn(n, k, device=device) / k**0.5, compress_statistics=True)
    dense, bias = F.dequantize_4bit(packed, state).double(), torch.randn(n, device=device, requires_grad=True)
    x, v = torch.randn(1, m, k).to(device, dtype).requires_grad_(), torch.randn(1, m, n).to(device, dtype)
    y, exact = (F.matmul_4bit(x, packed, state, bias=bias, int8=int8) for int8 in (True, False))
    (of_x, of_bias), (exact_of_x, exact_of_bias) = (torch.autograd.grad(each, (x, bias), v) for each in (y, exact))
    assert_near(y, x.double() @ dense.T + bias, ERROR)
    assert_near(of_x, v.double() @ dense, ERROR)
    assert torch.equal(of_bias, exact_of_bias)
    assert (y - exact).norm() > 5e-3 * exact.norm()
    assert (of_x - exact_of_x).norm() > 5e-3 * of_x.norm()
    assert torch.equal(y.mul_(1), F.matmul_4bit(x, packed, state, bias=bias, int8=True))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("n", "rank"), [(64, 3), (1088, 0), (1088, 16), (1088, 70)])
def test_a_low_rank_term_is_not_rounded(backend, device, n, rank, dtype):
    weight, _ = four_bit(device, n, 192, compress_statistics=False)
    weight.scales.absmax[:3] = 0  # the term does not depend on a row's scale
    rows = backend.rotate_input(torch.randn(ROWS + 7, 192).to(device, dtype))
    left, right = torch.randn(ROWS + 7, rank + 5).to(device, dtype)[:, 5:], torch.randn(rank, n).to(device, dtype).T
    rounded = backend.rotate_4bit(weight, False)
    plain = backend.rotated_product(rows, rounded, None, torch.float32, None)
    y = backend.rotated_product(rows, rounded, None, dtype, LowRank(left, right))
    assert_near(y, plain + left.double() @ right.double().T, 4e-3 if dtype is torch.bfloat16 else 6e-4)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_product_is_added_to_an_earlier_one_in_place(backend, device, dtype):
    rows = backend.rotate_input(torch.randn(ROWS + 7, 192).to(device, dtype))
    first, second = (backend.rotate_4bit(four_bit(device, 320, 192)[0], False) for _ in range(2))
    total, term = (backend.rotated_product(rows, each, None, dtype) for each in (first, second))
    wanted = total + term
    assert backend.rotated_product(rows, second, None, dtype, None, total) is total
    assert torch.equal(total, wanted)


@pytest.mark.parametrize("kind", ["outliers", "constant"])
def test_the_rotation_spreads_what_would_set_the_scale(backend, device, kind):
    x = torch.randn(8, 1024)
    x[:, 5 if kind == "outliers" else slice(None)] += 100
    assert (backend.rotate_input(x.to(device, torch.float16)).scales < (20 if kind == "outliers" else 210)).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_what_is_not_finite_spoils_its_row_and_no_other(device, transposed, value, dtype):
    (weight, _), x = four_bit(device, 1088, 1088), torch.randn(ROWS, 1088).to(device, dtype)
    x[1, 7] = x[-1, -1] = x[-1, -2] = value
    spoilt = ~matmul4(x, weight, None, transposed, int8=True).isfinite()
    assert spoilt[[1, -1]].all()
    assert spoilt.sum() == 2 * 1088


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_a_broken_scale_spoils_what_it_does_in_the_exact_product(device, transposed, value):
    (weight, _), x = four_bit(device, 128, 128, compress_statistics=False), torch.randn(ROWS, 128).to(device)
    weight.scales.absmax[19] = value
    found, exact = (matmul4(x, weight, None, transposed, int8=int8).isfinite() for int8 in (True, False))
    assert torch.equal(found, exact)
    assert not found.all()


@pytest.mark.parametrize(
    ("m", "n", "k", "blocksize"), [(511, 64, 64, 64), (ROWS, 72, 64, 64), (ROWS, 64, 96, 64), (ROWS, 64, 64, 32)]
)
def test_other_shapes_get_the_exact_product(device, m, n, k, blocksize):
    weight, _ = four_bit(device, n, k, blocksize=blocksize)
    for transposed in False, True:
        x = torch.randn(m, n if transposed else k).to(device, torch.bfloat16)
        assert torch.equal(matmul4(x, weight, None, transposed, int8=True), matmul4(x, weight, None, transposed))
