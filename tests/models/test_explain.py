import copy
import logging

import pytest
import torch

import bnb_core
from bnb_core import explain, nn
from bnb_core.backends import Backend, Route, using
from bnb_core.nn.parametrize import replace_parameter_4bit


def model(device):
    replace_parameter_4bit(convolution := torch.nn.Conv1d(8, 8, 1), "weight")
    modules = {
        "first": nn.LinearNF4(256, 128),
        "second": nn.LinearNF4(256, 128),
        "int8": nn.Linear8bitLt(256, 128, has_fp16_weights=False, threshold=6.0),
        "trainable": nn.Linear8bitLt(256, 128),
        "experts": nn.GroupedLinear4bit(nn.Params4bit(torch.randn(2, 64, 256))),
        "table4": nn.EmbeddingNF4(10, 64),
        "table8": nn.Embedding8bit(10, 64),
        "convolution": convolution,
        "dense": torch.nn.Linear(4, 4),
    }
    return torch.nn.ModuleDict(modules).to(device, torch.bfloat16)


def test_every_quantized_module_is_explained_and_none_changes(device):
    layers = model(device)
    before = copy.deepcopy(layers.state_dict())
    found = explain(layers, rows=16)
    assert list(found.routes) == [*list(layers)[:-2], "convolution.weight"]
    backend = bnb_core.backends.backend_for(layers.first.weight)
    assert {(route.backend, route.plugin) for route in found.routes.values()} <= {
        (backend.name, backend.plugin),
        ("reference", None),
    }
    assert f"first and 1 more: LinearNF4, nf4 (128, 256), 16 rows of bfloat16\n  backend {backend.name}" in found
    torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("rows", [1, 40, 300, 5000])
@pytest.mark.parametrize("name", ["first", "int8"])
def test_the_named_kernel_is_the_one_that_runs(name, rows):
    layer, x = model("cuda")[name], torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16)
    (route,) = explain(layer, rows).routes.values()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer(x)
        torch.cuda.synchronize()
    assert route.plan
    assert route.kernel in {event.name for event in profile.events()}


def test_a_layer_that_cannot_compute_yet():
    found = explain(nn.LinearNF4(64, 8))
    assert found.routes == {"": None}
    assert "not quantized yet" in repr(found)


def test_the_logger_gets_the_same_facts(caplog):
    class Named(Backend):
        def route_matmul4(self, x, weight, *, starts=None):
            return Route("named", "its-plugin", "its-kernel", f"for {len(x)}")

    layer = nn.LinearNF4(64, 8).to("cpu")
    with using(Named(), "cpu"), caplog.at_level(logging.DEBUG, "bnb_core"):
        layer(torch.ones(3, 64))
        facts = "backend named, plugin its-plugin, kernel its-kernel, plan for 3"
        assert facts in explain(layer, 3)
    assert facts in caplog.text


@pytest.mark.parametrize(
    ("subject", "rows", "error", "message"),
    [
        pytest.param(torch.nn.Linear(2, 2), 1, ValueError, "no quantized layer", id="dense"),
        pytest.param(torch.ones(2), 1, TypeError, "a layer or a model", id="tensor"),
        pytest.param(nn.LinearNF4(64, 8), 0, ValueError, "whole number from 1", id="no-rows"),
    ],
)
def test_refusals(subject, rows, error, message):
    with pytest.raises(error, match=message):
        explain(subject, rows)
