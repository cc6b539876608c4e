"""The registered operators, and tracing through them."""

import pytest
import torch

import bnb_core.functional as F
from bnb_core.nn import LinearNF4


def arguments(name, device):
    w, x = torch.randn(6, 64, device=device), torch.randn(2, 64, device=device)
    packed, state = F.quantize_nf4(w)
    nested = F.quantize_nf4(w, compress_statistics=True)[1]
    codes, blockwise = F.quantize_blockwise(w, blocksize=64)
    second_level = nested.absmax, nested.state2.code, nested.offset
    return {
        "quantize_4bit": (w.t(), 64, "fp4", torch.int8),
        "dequantize_4bit": (packed, state.absmax, 64, "nf4", [6, 64], torch.float16),
        "quantize_blockwise": (w.t(), blockwise.code, 64),
        "dequantize_blockwise": (codes, blockwise.absmax, blockwise.code, 64, torch.bfloat16),
        "gemv_4bit": (x, packed, [6, 64], state.absmax, state.code, 64),
        "gemm_4bit": (x, packed, [6, 64], nested.state2.absmax, 64, "nf4", w[:, 0], *second_level),
    }[name]


WITH_OUT = ["dequantize_4bit", "dequantize_blockwise", "gemv_4bit"]
CHECKS = ("test_schema", "test_faketensor")


@pytest.mark.parametrize("name", ["quantize_4bit", "quantize_blockwise", "gemm_4bit", *WITH_OUT])
def test_schema_and_shapes(device, name):
    torch.library.opcheck(getattr(torch.ops.bnb_core, name).default, arguments(name, device), test_utils=CHECKS)


@pytest.mark.parametrize("name", WITH_OUT)
def test_out_overloads(device, name):
    operator, inputs = getattr(torch.ops.bnb_core, name), arguments(name, device)
    expected = operator(*inputs)
    out = torch.zeros_like(expected)
    operator.out(*inputs, out)
    assert torch.equal(out, expected)
    torch.library.opcheck(operator.out, (*inputs, out), test_utils=CHECKS)


def test_meta_tensors_beyond_2_31_elements():
    packed, state = F.quantize_nf4(torch.empty(1 << 16, 1 << 16, device="meta"), compress_statistics=True)
    assert (packed.shape, state.absmax.shape) == ((1 << 31, 1), (1 << 26,))
    assert F.dequantize_4bit(packed, state).shape == (1 << 16, 1 << 16)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.torch_since("2.8")
def test_layer_compiles_whole(storage):
    layer = LinearNF4(64, 8, quant_storage=storage).to("cpu")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows, 64, requires_grad=True)
        y, expected = compiled(x), layer(x)
        assert torch.equal(y, expected)
        inputs = x, layer.bias
        torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))
    with torch.no_grad():
        assert torch.equal(compiled(x), expected)


def test_round_trip_compiles_whole():
    def round_trip(x):
        return F.dequantize_4bit(*F.quantize_nf4(x, compress_statistics=True))

    x = torch.randn(8, 64)
    assert torch.equal(torch.compile(round_trip, backend="aot_eager", fullgraph=True)(x), round_trip(x))
