"""The int8 functions against their definitions, by the reference and by the kernels."""

import math

import pytest
import torch

import bnb_core.functional as F
from bnb_core.ops import int8 as ops

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


def random_codes(*shape, device):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


def test_rows_are_scaled_without_their_outliers_and_whole_columns_are_zeroed(device):
    x = torch.tensor([[1.0, -6.0, 2.0, 0.5], [0.0, 0.0, 0.0, 0.0], [1.0, 4.0, -2.0, 7.0]], device=device)
    codes, scales, columns = F.int8_vectorwise_quant(x, threshold=6.0)
    assert codes.tolist() == [[64, 0, 127, 0], [0, 0, 0, 0], [32, 0, -64, 0]]
    assert scales.tolist() == [2.0, 0.0, 4.0]
    assert columns.tolist() == [1, 3]
    assert (codes.dtype, scales.dtype, columns.dtype) == (torch.int8, torch.float32, torch.int64)


def test_ties_round_to_even(device):
    codes, _, columns = F.int8_vectorwise_quant(torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5]], device=device))
    assert codes.tolist() == [[127, 0, 2, 2, 0, -2]]
    assert columns is None


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("threshold", [0.0, 3.0, 100.0], ids=["off", "some", "none-found"])
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (192,), (3, 33), (2, 2, 4, 64), (2, 9000), (70, 72), (150, 37), (0, 8), (3, 0)],
    ids=str,
)
def test_quantizing_follows_the_definition(device, shape, threshold, dtype):
    x = torch.randn(shape).to(dtype)
    codes, scales, columns = F.int8_vectorwise_quant(x.to(device), threshold)

    rows = x.float().reshape(math.prod(shape[:-1]), shape[-1])
    is_outlier = rows.abs() >= (threshold or math.inf)
    largest = torch.nn.functional.pad(rows.abs() * ~is_outlier, (0, 1)).amax(1)
    expected = (rows * (torch.tensor(127.0) / largest[:, None])).round() * ~is_outlier.any(0)
    assert torch.equal(codes.cpu(), expected.nan_to_num().to(torch.int8).view(shape))
    assert torch.equal(scales.cpu(), largest)
    assert columns is None or columns.tolist() == is_outlier.any(0).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda w: w.t(), id="transposed"),
        pytest.param(lambda w: w[::3], id="strided"),
        pytest.param(lambda w: w[:, 5:133], id="columns"),
        pytest.param(lambda w: w[:1].expand(4, -1), id="expanded"),
        pytest.param(lambda w: w.flatten()[1:129].view(4, 32), id="odd-offset"),
    ],
)
def test_views_give_what_their_copies_give(device, view):
    x = view(torch.randn(16, 144, device=device).half())
    copy = x.clone(memory_format=torch.contiguous_format)
    torch.testing.assert_close(F.int8_vectorwise_quant(x, 2.5), F.int8_vectorwise_quant(copy, 2.5), rtol=0, atol=0)

    codes = view(random_codes(16, 144, device=device))
    scales = torch.full((len(codes),), 127.0, device=device)
    torch.testing.assert_close(F.int8_vectorwise_dequant(codes, scales), codes.float())
    assert torch.equal(F.int8_linear_matmul(codes, codes).cpu(), codes.cpu().int() @ codes.cpu().int().T)


@pytest.mark.parametrize("scale", [1e-42, 1e-37, 1e30], ids=["subnormal", "tiny", "huge"])
def test_extreme_scales_keep_their_codes(device, scale):
    codes, _, _ = F.int8_vectorwise_quant((torch.tensor([[1.0, -0.75, 0.0, 0.25]]) * scale).to(device))
    assert codes.tolist() == [[127, -95, 0, 32]]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(5,), (3, 33), (2, 3, 4104), (0, 8)], ids=str)
def test_decoding_rounds_once(device, shape, dtype):
    codes, scales = random_codes(*shape, device="cpu"), torch.rand(shape[:-1])
    decoded = ops.int8_dequantize(codes.to(device), scales.to(device), dtype)
    assert torch.equal(decoded.cpu(), (codes * scales[..., None] * (1 / 127)).to(dtype))


def test_double_quantizing_zeroes_only_the_outlier_in_its_column(device):
    x = torch.tensor([[1.0, -8.0], [-4.0, 2.0]], device=device)
    buffers = {"out_col": torch.empty_like(x, dtype=torch.int8), "row_stats": x.new_empty(2)}
    by_row, by_column, row_scales, column_scales, columns = F.int8_double_quant(x, threshold=6.0, **buffers)
    assert by_row.tolist() == [[127, 0], [-127, 0]]
    assert by_column.tolist() == [[32, 0], [-127, 127]]
    assert (row_scales.tolist(), column_scales.tolist(), columns.tolist()) == ([1, 4], [4, 2], [1])
    assert by_column is buffers["out_col"]
    assert row_scales is buffers["row_stats"]


@pytest.mark.parametrize(
    ("leading", "n", "k"),
    [((), 3, 16), ((1,), 1, 1), ((4,), 1, 7), ((2, 3), 24, 2050), ((0,), 4, 16), ((2,), 0, 16), ((2,), 3, 0)],
    ids=str,
)
def test_integer_product_is_exact(device, leading, n, k):
    a, b = random_codes(*leading, k, device=device), random_codes(n, k, device=device)
    expected = (a.cpu().double() @ b.cpu().double().T).int()
    assert torch.equal(F.int8_linear_matmul(a, b).cpu(), expected)
    out = torch.empty(*leading, 2 * n, dtype=torch.int32, device=device)[..., ::2]
    assert F.int8_linear_matmul(a, b, out) is out
    assert torch.equal(out.cpu(), expected)


def test_reference_product_in_floats_is_exact_under_autocast(monkeypatch):
    monkeypatch.setattr("bnb_core.backends.reference.int8.int_mm", None)
    a = torch.full((2, 5001), 127, dtype=torch.int8)
    with torch.autocast("cpu"):
        assert F.int8_linear_matmul(a, a).unique().tolist() == [5001 * 127**2]


def test_the_steps_add_up_to_the_fused_product(device):
    x, bias = torch.randn(2, 5, 64, device=device).half(), torch.randn(24, device=device).half()
    x[0, 1, 9] = 30
    weight, weight_scales, _ = F.int8_vectorwise_quant(torch.randn(24, 64, device=device))
    codes, scales, columns = F.int8_vectorwise_quant(x, 6.0)

    sums = F.int8_linear_matmul(codes, weight)
    scaled = F.int8_mm_dequant(sums, scales, weight_scales, bias=bias)
    expected = sums.double() * scales.view(2, 5, 1) * weight_scales / 127**2 + bias
    torch.testing.assert_close(scaled, expected.half())
    torch.testing.assert_close(ops.int8_scaled_mm(codes, weight, scales, weight_scales, bias), scaled)

    mixed, outliers = ops.int8_mixed_scaled_mm(x, codes, weight, scales, weight_scales, columns, bias)
    expected += x[..., 9:10].double() * F.int8_vectorwise_dequant(weight, weight_scales)[:, 9]
    torch.testing.assert_close(mixed, expected.half())
    assert torch.equal(outliers, x[..., 9:10])
    assert torch.equal(ops.int8_linear(x, weight, weight_scales, bias, 6.0), mixed)


X, CODES, SCALES = torch.ones(2, 16), torch.ones(2, 16, dtype=torch.int8), torch.ones(2)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        pytest.param(F.int8_vectorwise_quant, (X.double(),), "dtype of A", id="float64"),
        pytest.param(F.int8_vectorwise_quant, (X[0, 0],), "scalar", id="scalar"),
        pytest.param(F.int8_vectorwise_quant, (X, -1.0), "threshold", id="negative-threshold"),
        pytest.param(F.int8_vectorwise_quant, (X, math.nan), "threshold", id="nan-threshold"),
        pytest.param(F.int8_vectorwise_quant, (torch.ones(2**22),), "split it", id="overlong-row"),
        pytest.param(F.int8_vectorwise_dequant, (CODES, SCALES[:1]), "stats must hold 2", id="short-scales"),
        pytest.param(F.int8_linear_matmul, (CODES, CODES[:, :8]), r"input's \(16\)", id="other-width"),
        pytest.param(F.int8_linear_matmul, (CODES, X), "int8 matrix", id="float-weight"),
        pytest.param(F.int8_linear_matmul, (CODES, CODES, CODES.int()), "out must have", id="other-out"),
        pytest.param(F.int8_linear_matmul, (CODES, CODES, None, torch.int8), "dtype must be", id="int8-result"),
        pytest.param(F.int8_mm_dequant, (CODES.int(), SCALES, SCALES), "col_stats must hold 16", id="short-columns"),
        pytest.param(ops.int8_linear, (X, CODES, SCALES[:1], None, 6.0), "SCB", id="short-SCB"),
        pytest.param(ops.int8_linear, (X, CODES, SCALES, X[0], 6.0), "bias must hold 2", id="long-bias"),
        pytest.param(
            ops.int8_mixed_scaled_mm, (X, CODES, CODES, SCALES, SCALES, torch.tensor([16])), "0 to 15", id="far-column"
        ),
    ],
)
def test_bad_arguments_are_named(device, function, arguments, message):
    arguments = [value.to(device) if isinstance(value, torch.Tensor) else value for value in arguments]
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_quantizing_without_a_threshold_passes_opcheck():
    assert set(torch.library.opcheck(torch.ops.bnb_core.int8_vectorwise_quant.default, (X,)).values()) == {"SUCCESS"}
