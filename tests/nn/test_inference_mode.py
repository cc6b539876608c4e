"""What was built, moved or loaded under `torch.inference_mode` trains and loads afterwards."""

import copy
import weakref

import pytest
import torch

import bnb_core
from nn.kinds import KINDS, TRAINABLE, K, N, arguments_for, each, output

ACTIONS = ["move", "cast", "load", "assign", "load-on-meta"]


def after(action, build, device):
    """A module on which `action` was done under inference mode."""
    module = build() if action in ("move", "load") else build().to("meta" if "meta" in action else device)
    with torch.inference_mode():
        if action == "build":
            module = build()
        elif action == "cast":
            module.half().float()
        elif action != "move":
            saved = {key: value.clone() for key, value in build().to(device).state_dict().items()}
            module.load_state_dict(saved, assign=action == "assign")
        return module.to(device)


def check_trains(module, device):
    x, *rest = arguments_for(module, device)
    expected, trained = copy.deepcopy(module), [p for p in module.parameters() if p.requires_grad]
    before = [p.detach().clone() for p in trained]
    module(x.requires_grad_(), *rest).sum().backward()
    torch.optim.SGD(trained, lr=1).step()
    assert torch.equal(x.grad, torch.autograd.grad(expected(x, *rest).sum(), x)[0])
    assert not any(torch.equal(new, old) for new, old in zip(trained, before, strict=True))


@each(KINDS | TRAINABLE, "4-bit", "4-bit-in-bfloat16", "int8", "int8-trainable", "experts")
@pytest.mark.parametrize("action", ACTIONS)
def test_trains(device, build, action):
    check_trains(after(action, build, device), device)


@each(KINDS | TRAINABLE, "4-bit", "int8", "int8-trainable")
def test_trains_if_built_there(device, build):
    check_trains(after("build", build, device), device)


@pytest.mark.parametrize("bits", [4, 8])
def test_trains_if_converted_there(device, bits):
    layer = torch.nn.Linear(K, N)
    with torch.inference_mode():
        layer = bnb_core.quantize(layer, bits=bits, device=device, progress=False)
    check_trains(layer, device)


@each(KINDS | TRAINABLE, "4-bit", "int8", "int8-trainable", "4-bit-table", "int8-table", "experts")
@pytest.mark.parametrize("action", ACTIONS)
def test_loads(device, build, action):
    module, source = after(action, build, device), build().to(device)
    module.load_state_dict(source.state_dict())
    assert torch.equal(output(module, device), output(source, device))


def test_a_parameter_that_was_packed_there_loads_and_passes_gradients(device):
    layer, source = torch.nn.Linear(K, N, device=device), KINDS["parametrized"]().to(device)
    with torch.inference_mode():
        bnb_core.nn.parametrize.replace_parameter_4bit(layer, "weight", compress_statistics=True)
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.weight, source.weight)
    check_trains(layer, device)


@each(KINDS | TRAINABLE)
def test_a_copy_made_there_is_cast_and_loaded_there(device, build):
    """Its bias is an inference tensor, as is one that a loader assigns."""
    original, source = build().to(device), build().to(device)
    with torch.inference_mode():
        cast, loaded = copy.deepcopy(original).half().float(), copy.deepcopy(original)
        loaded.load_state_dict(source.state_dict())
        assert torch.equal(output(loaded, device), output(source, device))
        found = output(cast, device)
    assert torch.equal(found, output(original.half().float(), device))


@each(KINDS, "4-bit", "int8")
@pytest.mark.parametrize("watched", [False, True])
def test_a_tied_weight_and_a_buffer_made_there_are_loaded_there(device, build, watched):
    with torch.inference_mode():
        layer, table = build().to(device), torch.nn.Embedding(N, K, device=device)
        layer.weight = table.weight
        layer.register_buffer("count", torch.zeros(1, device=device))
        watcher = weakref.ref(table.weight) if watched else None
        layer.load_state_dict({key: torch.ones_like(value) for key, value in layer.state_dict().items()})
    assert all((tensor == 1).all() for tensor in (table.weight, layer.weight, layer.count))
    assert watcher or layer.weight is table.weight
