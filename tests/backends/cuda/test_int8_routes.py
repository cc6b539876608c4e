"""How each generation of GPU multiplies by int8 weights. The mock driver plays them."""

import pytest
import torch

from backends.cuda.every_kernel import int8_weight
from bnb_core.backends import Backend
from bnb_core.backends.cuda.int8 import gemm
from bnb_core.formats.weight8 import OutlierList, Weight8
from closeness import assert_near


@pytest.mark.parametrize(
    ("capability", "m", "n", "dtype", "kernel"),
    [
        (75, 1, 256, torch.bfloat16, "int8_stream_bf16_8"),
        (75, 32, 32, torch.float32, "int8_stream_f32_32"),  # its most warps would pass 64 KB
        (75, 2048, 1024, torch.float16, "int8_turing_f16"),
        (70, 16, 256, torch.float16, "int8_general_f16"),
        (70, 200, 256, torch.float16, "int8_dequantize_f16"),
        (70, 200, 256, torch.bfloat16, "int8_general_bf16"),
    ],
)
def test_the_route_names_the_kernel_that_reads_the_weight(mocked, mock_driver, capability, m, n, dtype, kernel):
    backend, x, weight = mocked(capability), torch.zeros(2, m, 2048, dtype=dtype)[:1], int8_weight("cpu", n, 2048)
    out, _ = backend.prepare_int8(x, weight, None, 0.0)(x, weight, None)
    assert (out.shape, out.dtype) == ((1, m, n), dtype)
    assert mock_driver.launches[-1].kernel == backend.route_int8(x, weight, 0.0).kernel == kernel


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [[], [0, 5, 39], list(range(40))], ids=len)
def test_the_gemm_follows_the_definition(monkeypatch, dtype, columns):
    monkeypatch.setattr(gemm, "_STRIP", 700)
    reference, weight, bias = Backend(), int8_weight("cpu", 37, 40), torch.randn(37).to(dtype)
    x = torch.randn(9, 40).clamp(-5, 5).to(dtype)
    x[3, columns], weight.scales[5] = 300, 0
    codes, scales, _ = reference.quantize_rows(x, 6.0)
    # What follows the listed columns is whatever the memory held.
    words = torch.tensor([len(columns), *columns, *[7, -(2**31), 2**31 - 1] * 14][:41], dtype=torch.int32)
    out = torch.empty(9, 37, dtype=dtype)
    with torch.autocast("cpu"):
        gemm.multiply(reference.dequantize_rows, x, Weight8(codes, scales), OutlierList(words), weight, bias, out)

    seen = codes.double() * scales[:, None] / 127
    seen[:, columns] = x[:, columns].double()
    assert_near(out, seen @ weight.codes.double().T * weight.scales / 127 + bias)


@pytest.mark.parametrize("shape", [(16, 1), (1, 16), (4, 4)], ids=str)
@pytest.mark.parametrize("operand", ["scales", "bias"])
def test_the_gemm_takes_scales_and_a_bias_of_any_shape(monkeypatch, operand, shape):
    monkeypatch.setattr(gemm, "_STRIP", 8 * 40 if shape[0] == 1 else 1 << 20)
    reference, x, weight, out = Backend(), torch.randn(16, 40), int8_weight("cpu", 16, 40), torch.empty(16, 16)
    rows, bias = Weight8(*reference.quantize_rows(x, 0.0)[:2]), torch.randn(16)
    expected = reference.scaled_product(rows, weight, bias, x.dtype)
    if operand == "scales":
        weight = weight._replace(scales=weight.scales.view(shape))
    else:
        bias = bias.view(shape)

    def dequantize(weight, dtype):
        """The kernel sees only the address of the scales."""
        return reference.dequantize_rows(Weight8(weight.codes, weight.scales.view(-1)), dtype)

    gemm.multiply(dequantize, x, rows, None, weight, bias, out)
    assert_near(out, expected)
