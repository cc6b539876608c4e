"""Muon, against torch's and against a singular value decomposition."""

import copy

import pytest
import torch

from bnb_core import optim
from bnb_core.optim import muon
from optim.runs import (
    assert_same,
    contents,
    make,
    members,
    offload,
    parameters,
    set_gradients,
    share_of_move,
    through_a_file,
    train,
)

# Two that are stacked, a tall one, and one too small for 8 bits.
SHAPES = [(33, 129), (129, 33), (33, 129), (7, 5)]
needs_torchs = pytest.mark.torch_since("2.9")


def matrices(device, dtype=torch.float32):
    return parameters(device, dtype, SHAPES)


def assert_each_follows(found, expected, start, tolerance):
    assert max(share_of_move([a], [b], [c]) for a, b, c in zip(found, expected, start, strict=True)) < tolerance


@needs_torchs
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 0.02), (8, 0.04)])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="defaults"),
        pytest.param({"lr": 0.02, "nesterov": False, "momentum": 0.5}, id="plain-momentum"),
        pytest.param({"lr": 0.02, "momentum": 0, "weight_decay": 2}, id="no-momentum"),
        pytest.param({"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}, id="adamw-rates"),
        pytest.param({"lr": 0.02, "ns_steps": 2, "ns_coefficients": (2, -1.5, 0.5)}, id="iteration"),
        pytest.param({"lr": 0.02, "eps": 1e4, "weight_decay": 0}, id="eps-shows-the-momentums-scale"),
    ],
)
def test_follows_torch(options, bits, tolerance, device):
    ours = train(getattr(optim, f"Muon{bits}bit")(matrices(device), **options), range(5))
    theirs = train(torch.optim.Muon(matrices(device), **options), range(5))
    assert_each_follows(ours, theirs, matrices("cpu"), tolerance)


@needs_torchs
def test_follows_torch_under_a_scheduler_that_cycles_momentum(device):
    def run(optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8, base_momentum=0.3)
        for step in range(6):
            train(optimizer, [step])
            scheduler.step()
        return optimizer

    ours, theirs = run(optim.Muon(matrices(device))), run(torch.optim.Muon(matrices(device)))
    assert_each_follows(members(ours), members(theirs), matrices("cpu"), 0.02)
    buffers = [theirs.state[p]["momentum_buffer"] for p in members(theirs)]
    torch.testing.assert_close([ours.state[p]["state1"] for p in members(ours)], buffers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_step_has_the_gradients_singular_vectors_and_values_near_one(dtype, device):
    p = torch.nn.Parameter(torch.zeros(33, 129, dtype=dtype, device=device))
    train(optim.Muon8bit([p], lr=1.0), [0])
    u, _, vh = torch.linalg.svd(p.grad.cpu().double(), full_matrices=False)
    inner = -u.T @ p.detach().cpu().double() @ vh.T
    assert 0.65 < inner.diag().min() <= inner.diag().max() < 1.2
    assert (inner - inner.diag().diag()).abs().max() < 0.03


@pytest.mark.parametrize("duplicate", ["file", "copy", "offload"])
def test_resuming_is_exact(duplicate, device):
    unbroken, resumed = (make("Muon8bit", matrices(device, torch.bfloat16), stochastic_rounding=True) for _ in "12")
    train(unbroken, range(4))
    params = train(resumed, range(2))
    assert [resumed.state[p]["state1"].element_size() for p in params] == [1, 1, 1, 4]
    if duplicate == "file":
        saved, resumed = through_a_file(resumed.state_dict()), optim.Muon8bit(params, momentum=0.1, ns_steps=1)
        resumed.load_state_dict(saved)
    elif duplicate == "copy":
        resumed = copy.deepcopy(resumed)
    else:
        offload(resumed)
    train(resumed, range(2, 4))
    assert_same(contents(resumed), contents(unbroken))


@needs_torchs
def test_torchs_checkpoint_is_converted_but_not_for_sgd(device):
    theirs = torch.optim.Muon(matrices(device), lr=0.02)
    start = [p.detach().clone() for p in train(theirs, range(3))]
    ours = optim.Muon8bit([torch.nn.Parameter(p.clone()) for p in start], momentum=0.1)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert_each_follows(train(ours, range(3, 6)), train(theirs, range(3, 6)), start, 0.04)
    with pytest.raises(ValueError, match="kind of optimizer"):
        make("SGD8bit", matrices(device)).load_state_dict(theirs.state_dict())


def test_stochastic_rounding_keeps_small_steps(device):
    def moved(dtype, **options):
        p = torch.nn.Parameter(torch.full((128, 128), 1.5, dtype=dtype, device=device))
        return 1.5 - train(optim.Muon8bit([p], **options), range(5))[0].double().mean().item()

    assert moved(torch.bfloat16) == 0
    assert moved(torch.bfloat16, stochastic_rounding=True) == pytest.approx(moved(torch.float32), rel=0.1)


def test_stacks_strides_and_empty_matrices_do_not_show(device, monkeypatch):
    together = train(make("Muon8bit", matrices(device)), range(2))
    monkeypatch.setattr(muon, "_STACK_SIZE", 1)
    params = [torch.nn.Parameter(p.detach().t().contiguous().t()) for p in matrices(device)]
    train(make("Muon8bit", params + parameters(device, shapes=[(0, 3), (3, 0)])), range(2))
    assert_each_follows(params, together, matrices("cpu"), 0.02)


def test_a_nan_stays_in_its_matrix(device):
    set_gradients(params := matrices(device), 0)
    params[0].grad[0, 0] = torch.nan
    optim.Muon8bit(params).step()
    assert [bool(p.isfinite().all()) for p in params] == [False, True, True, True]


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        pytest.param({"params": [torch.ones(3)]}, "only matrices", id="bias"),
        pytest.param({"momentum": 1.0}, "below 1", id="momentum"),
        pytest.param({"adjust_lr_fn": "other"}, "adjust_lr_fn", id="rate"),
        pytest.param({"ns_coefficients": (1, 2)}, "three numbers", id="coefficients"),
        pytest.param({"ns_steps": -1}, "a count", id="steps"),
        pytest.param({"max_unorm": 1.0}, "no max_unorm", id="clipping"),
        pytest.param({"skip_zeros": True}, "no skip_zeros", id="skipping"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(group, cause):
    optimizer = optim.Muon8bit(matrices("cpu"))
    with pytest.raises(ValueError, match=cause):
        optimizer.add_param_group({"params": matrices("cpu"), **group})
    assert len(optimizer.param_groups) == 1


def test_a_step_that_raises_changes_no_parameter():
    optimizer = optim.Muon8bit(params := matrices("cpu"))
    before = [p.detach().clone() for p in train(optimizer, [0])]
    optimizer.state[params[-1]]["state1"] = torch.zeros(3)
    with pytest.raises(ValueError, match="state1"):
        optimizer.step()
    assert_same([p.detach() for p in params], before)
