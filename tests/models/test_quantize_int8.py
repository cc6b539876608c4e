"""`bnb_core.quantize` with 8 bits."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import bnb_core
from bnb_core.nn import Linear8bitLt


def make_model():
    return nn.Sequential(
        nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 96, bias=False), nn.Linear(96, 96), nn.Linear(96, 8)
    )


def quantize(model, **options):
    return bnb_core.quantize(model, bits=8, progress=False, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_model_is_converted_and_computes_about_the_same(device, dtype):
    dense, x = make_model().to(dtype), torch.randn(5, 64, dtype=dtype, device=device)
    dense[3].weight = dense[2].weight
    model = quantize(copy.deepcopy(dense), threshold=4.0, skip="4", device=device)
    assert [type(layer) for layer in model] == [Linear8bitLt, nn.GELU, Linear8bitLt, Linear8bitLt, nn.Linear]
    assert (model[0].weight.dtype, model[0].state.threshold) == (torch.int8, 4.0)
    assert model[3].weight is model[2].weight
    expected = dense.to(device)(x)
    assert (model(x) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_it_saves_and_loads_through_safetensors(device, start):
    model, x = quantize(make_model(), device=device), torch.randn(5, 64, device=device)
    saved = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    with torch.device(start):
        loaded = quantize(make_model())
    loaded.load_state_dict(saved)
    assert torch.equal(loaded.to(device)(x), model(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"bits": 8, "quant_type": "fp4"}, "quant_type applies only to bits=4", id="4-bit-option"),
        pytest.param({"threshold": 5.0}, "threshold applies only to bits=8", id="8-bit-option"),
        pytest.param({"bits": 8, "threshold": -1.0}, "nothing was changed.*threshold", id="negative-threshold"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        bnb_core.quantize(model, progress=False, **options)
    assert type(model[0]) is nn.Linear
