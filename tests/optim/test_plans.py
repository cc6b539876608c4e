"""A step by earlier plans must notice whatever has changed since they were made."""

import weakref

import pytest
import torch

from bnb_core import optim
from bnb_core._torch import forms
from bnb_core.ops import optim as ops
from optim.runs import assert_same, make, members, parameters, set_gradients, train


@pytest.fixture(params=["private", "public"])
def _comparison(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(forms, "_guards", lambda tensors: None)


OTHERS = {
    "dtype": lambda t: t.view(torch.int32),
    "shape": lambda t: t[:2],
    "dimensions": lambda t: t[None],
    "strides": lambda t: t.t(),
    "device": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "class": lambda t: torch.nn.Parameter(t, requires_grad=False),
}


@pytest.mark.usefixtures("_comparison")
@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize("repeated", [False, True])
def test_forms(other, repeated):
    first = torch.ones(4, 4)
    second = first if repeated else first.clone()
    same = forms.same_forms_as([first, second])
    assert same([first.clone(), second])
    assert not same([first, other(second)])
    assert not same([first])
    alive = weakref.ref(first)
    del first, second
    assert alive() is None


def test_the_quick_ways_are_taken(monkeypatch, device):
    """Shared codebooks and their copies included, since the quick comparison refuses a tensor that comes twice."""
    monkeypatch.setattr(forms, "_describe", None)
    bumps = []
    monkeypatch.setattr(forms, "increment_version", bumps.append)
    optimizer = make("AdamW8bit", params := parameters(device, shapes=[(4096,)] * 3))
    train(optimizer, [0])
    optimizer.state[params[0]]["qmap1"] = optimizer.state[params[0]]["qmap1"].clone()
    train(optimizer, [1])
    monkeypatch.setattr(ops, "check_batch", None)
    train(optimizer, [2])
    assert len(bumps) == (3 if torch.__version__ >= "2.5" else 9)


@pytest.mark.parametrize("key", ["parameter", "state2", "qmap1"])
def test_released_memory_is_noticed_under_a_plan(key, device):
    optimizer = make("AdamW8bit", params := parameters(device))
    train(optimizer, range(2))
    optimizer.state[params[0]].get(key, params[0]).untyped_storage().resize_(0)
    for _ in range(2):  # the plan must not take refused addresses for known ones
        with pytest.raises(RuntimeError, match="no memory"):
            optimizer.step()


def test_plans_do_not_pile_up():
    optimizer = make("Lion", params := parameters("cpu", shapes=[(2,)] * 20))
    train(optimizer, [0])
    for p in params:
        p.grad = None
        optimizer.step()
        assert sum(plan.size for plan in optimizer._plans.values()) <= 4 * len(params)


def add_parameter(optimizer, params):
    optimizer.param_groups[0]["params"].append(torch.nn.Parameter(params[0].detach().clone()))
    optimizer.param_groups[0]["params"][-1].grad = params[0].grad.clone()


def move_gradient(optimizer, params):
    params[0].grad, params[3].grad = None, params[0].grad


def own_book(optimizer, params):
    optimizer.state[params[1]]["qmap1"] = optimizer.state[params[1]]["qmap1"] * 0.5


CHANGES = {
    "nothing": lambda optimizer, params: None,
    "rate": lambda optimizer, params: optimizer.param_groups[0].update(lr=0.5),
    "gradient gone": lambda optimizer, params: setattr(params[1], "grad", None),
    "gradient new": lambda optimizer, params: setattr(params[3], "grad", params[0].grad.clone()),
    "gradient moved": move_gradient,
    "gradient shared": lambda optimizer, params: setattr(params[1], "grad", params[0].grad),
    "gradient strided": lambda optimizer, params: setattr(params[1].grad, "data", params[1].grad.t()),
    "parameter strided": lambda optimizer, params: setattr(params[1], "data", params[1].data.t()),
    "parameter added": add_parameter,
    "parameter removed": lambda optimizer, params: optimizer.param_groups[0]["params"].pop(0),
    "parameter twice": lambda optimizer, params: optimizer.param_groups[0]["params"].__setitem__(1, params[0]),
    "state cleared": lambda optimizer, params: optimizer.state.pop(params[1]),
    "state emptied": lambda optimizer, params: optimizer.state[params[1]].clear(),
    "state reordered": lambda optimizer, params: optimizer.state.update({params[0]: optimizer.state.pop(params[0])}),
    "step": lambda optimizer, params: optimizer.state[params[1]].update(step=50),
    "book": own_book,
    "override": lambda optimizer, params: optim.GlobalOptimManager.get_instance().override_config(params[1], "lr", 0.5),
}


@pytest.mark.usefixtures("_comparison")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_followed(change, device):
    def run(forgets):
        # The third has 32-bit state, and the fourth no gradient.
        params = parameters(device, shapes=[(64, 64), (64, 64), (100,), (64, 64)])
        optimizer = make("AdamW8bit", list(params))
        for step in range(3):
            set_gradients(params[:3], step)
            if step == 2:
                change(optimizer, params)
            if forgets:
                optimizer._forget_steps()
            optimizer.step()
        return [(p.detach(), optimizer.state.get(p, {})) for p in (*params, *members(optimizer))]

    assert_same(run(forgets=False), run(forgets=True))
