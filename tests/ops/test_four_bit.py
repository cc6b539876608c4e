"""The registered operators, and tracing through them."""

import pytest
import torch

import bnb_core.functional as F
from bnb_core.nn import LinearNF4


def arguments(name, device):
    w, x = torch.randn(6, 64, device=device), torch.randn(2, 64, device=device)
    packed, state = F.quantize_nf4(w)
    codes, blockwise = F.quantize_blockwise(w, blocksize=64)
    return {
        "dequantize_4bit": (packed, state.absmax, 64, "nf4", [6, 64], torch.float16),
        "dequantize_blockwise": (codes, blockwise.absmax, blockwise.code, 64, torch.bfloat16),
        "gemv_4bit": (x, packed, [6, 64], state.absmax, state.code, 64),
    }[name]


@pytest.mark.parametrize("name", ["dequantize_4bit", "dequantize_blockwise", "gemv_4bit"])
def test_out_overloads(device, name):
    operator, inputs = getattr(torch.ops.bnb_core, name), arguments(name, device)
    expected = operator(*inputs)
    out = torch.zeros_like(expected)
    operator.out(*inputs, out)
    assert torch.equal(out, expected)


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
