"""What every quantized layer refuses, and the checkpoints that it takes."""

import pytest
import torch

from bnb_core import nn
from bnb_core._torch import private

LAYERS = [
    pytest.param(lambda: nn.LinearNF4(192, 24, bias=False), id="4-bit"),
    pytest.param(lambda: nn.Linear8bitLt(192, 24, bias=False, has_fp16_weights=False), id="int8"),
    pytest.param(lambda: nn.EmbeddingNF4(24, 192), id="4-bit-table"),
    pytest.param(lambda: nn.Embedding8bit(24, 192), id="int8-table"),
]


def input_for(layer, device):
    if isinstance(layer, torch.nn.Embedding):
        return torch.tensor([3, 23], device=device)
    return torch.randn(2, 192, device=device, requires_grad=True)


@pytest.mark.parametrize("build", LAYERS)
def test_a_weight_whose_memory_was_released_is_refused(device, build):
    layer = build().to(device)
    x = input_for(layer, device)
    y = layer(x)
    storage = layer.weight.untyped_storage()
    size, kept = storage.nbytes(), layer.weight.data.clone()
    storage.resize_(0)
    try:
        with pytest.raises(RuntimeError, match="no memory"):
            layer(x)
        if y.requires_grad:
            with pytest.raises(RuntimeError, match="no memory"):
                y.sum().backward()
    finally:
        storage.resize_(size)
        layer.weight.data.copy_(kept)
    assert torch.equal(layer(x), y)


@pytest.mark.parametrize("build", LAYERS)
@pytest.mark.parametrize("weight", [None, [1, 2]], ids=["none", "list"])
def test_a_saved_weight_that_is_no_tensor_changes_nothing(build, weight):
    layer = build().to("cpu")
    x = input_for(layer, "cpu")
    before = layer(x)
    with pytest.raises(RuntimeError, match="weight"):
        layer.load_state_dict({**build().to("cpu").state_dict(), "weight": weight})
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("dtype", ["bfloat16", torch.int8, torch.float64], ids=str)
def test_a_compute_dtype_that_cannot_work_is_refused_at_once(dtype):
    with pytest.raises(ValueError, match="compute_dtype must be one of"):
        nn.LinearNF4(192, 24, compute_dtype=dtype)


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_bfloat16_near_1e5_through_an_int8_layer(device, threshold):
    dense, x = torch.nn.Linear(192, 24), (1e5 * torch.randn(3, 192)).bfloat16()
    layer = nn.Linear8bitLt(192, 24, has_fp16_weights=False, threshold=threshold)
    layer.load_state_dict(dense.state_dict())
    expected = dense(x.float())
    assert (layer.to(device)(x.to(device)).cpu() - expected).norm() < 0.02 * expected.norm()


def test_a_layer_loads_unpacked_state_keys(device):
    source, layer = (nn.LinearNF4(192, 24).to(device) for _ in range(2))
    statistics = {f"weight.{key}": value for key, value in source.weight.quant_state.as_dict().items()}
    layer.load_state_dict({"weight": source.weight.data, "bias": source.bias.data, **statistics})
    x = input_for(layer, device)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("build", LAYERS)
def test_every_torch_compiles_a_model_that_holds_one(build):
    torch.compiler.reset()
    model = torch.nn.Sequential(build().to("cpu"), torch.nn.GELU())
    x = input_for(model[0], "cpu")
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("build", LAYERS)
def test_layers_need_no_private_constructor(build, monkeypatch):
    monkeypatch.setattr(private, "Tensor", object)
    layer = build().to("cpu")
    assert layer.weight.is_leaf
    assert layer(input_for(layer, "cpu")).isfinite().all()
