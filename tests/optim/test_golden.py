"""Against what bitsandbytes computed and saved."""

import pytest
import torch

from bnb_core import optim
from optim.runs import share_of_move

NESTED = "__bnb_optimizer_quant_state__"


@pytest.fixture(
    params=[
        *(
            f"{family}{bits}bit"
            for family in ("Adam", "AdamW", "Lion", "SGD", "RMSprop", "Adagrad")
            for bits in (8, 32)
        ),
        *("LARS32bit", "LAMB32bit", "AdEMAMix8bit", "AdEMAMix"),
    ]
)
def case(request, golden):
    return next(case for case in golden["optimizers"] if case["class"] == request.param)


def start(case, values, device):
    param = torch.nn.Parameter(values.to(device, copy=True))
    return param, getattr(optim, case["class"])([param], **case["options"])


def follow(param, optimizer, grads):
    for grad in grads:
        param.grad = grad.to(param.device)
        optimizer.step()


def test_five_steps(case, golden, device):
    param, optimizer = start(case, golden["inputs"]["param"], device)
    follow(param, optimizer, golden["inputs"]["grads"])
    assert share_of_move([param], [case["after_5"]], [golden["inputs"]["param"]]) < 1e-3


def test_resumes_its_checkpoint(case, golden, device):
    param, optimizer = start(case, case["after_4"], device)
    optimizer.load_state_dict(case["state_dict"])
    follow(param, optimizer, golden["inputs"]["grads"][4:])
    assert share_of_move([param], [case["after_5"]], [case["after_4"]]) < 1e-3


def test_saves_the_same_checkpoint(case, golden, device):
    param, optimizer = start(case, golden["inputs"]["param"], device)
    follow(param, optimizer, golden["inputs"]["grads"][:4])
    ours, theirs = optimizer.state_dict(), case["state_dict"]
    assert ours["param_groups"] == theirs["param_groups"]
    assert ours["state"][0].keys() == theirs["state"][0].keys()
    assert ours["state"][0]["step"] == 4
    assert ours["state"][0][NESTED].keys() == theirs["state"][0][NESTED].keys()
    for key, expected in theirs["state"][0][NESTED].items():
        found = ours["state"][0][NESTED][key].cpu()
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if found.dtype is torch.uint8:
            assert (found != expected).float().mean() < 5e-3, key
        else:
            assert (found - expected).norm() < 1e-3 * expected.norm(), key
