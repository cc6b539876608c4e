"""Stochastic rounding of bfloat16 parameters."""

import math

import pytest
import torch

from bnb_core import optim
from bnb_core.backends.reference.stochastic import round_stochastically
from optim.runs import assert_same, contents, flat, make, parameters, through_a_file, train


def rounded_run(device, dtype=torch.bfloat16, **options):
    return make("AdamW8bit", parameters(device, dtype), stochastic_rounding=True, **options)


@pytest.mark.parametrize(("on", "expected"), [(False, 1.0), (True, 1 - 40e-4)])
def test_small_updates_add_up(on, expected, device):
    params = [torch.nn.Parameter(torch.ones(8192, dtype=torch.bfloat16, device=device)) for _ in range(2)]
    optimizer = optim.Lion8bit(params, lr=1e-4, stochastic_rounding=on)
    for p in params:
        p.grad = torch.ones_like(p)
    for _ in range(40):
        optimizer.step()
    assert flat(params).mean() == pytest.approx(expected, abs=1e-4)
    # Independent rounding makes each element's count of steps down binomial.
    chance = 1e-4 / 2**-8
    assert flat(params).std() == pytest.approx(on * 2**-8 * math.sqrt(40 * chance * (1 - chance)), rel=0.05)
    assert torch.equal(*params) is not on


def test_the_seed_alone_decides(device):
    first = flat(train(rounded_run(device, seed=5), range(2)))
    torch.manual_seed(1)
    assert_same(flat(train(rounded_run(device, seed=5), range(2))), first)
    assert not torch.equal(flat(train(rounded_run(device, seed=6), range(2))), first)


def test_the_checkpoint_carries_the_seed(device):
    unbroken = rounded_run(device, seed=2**40 + 5)
    params = [torch.nn.Parameter(p.detach().clone()) for p in train(unbroken, range(2))]
    resumed = optim.AdamW8bit(params)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    train(unbroken, range(2, 4))
    train(resumed, range(2, 4))
    assert_same(contents(resumed), contents(unbroken))


def test_float32_needs_none_and_float16_is_refused(device):
    plain = train(make("AdamW8bit", parameters(device)), [0])
    assert_same(flat(train(rounded_run(device, torch.float32), [0])), flat(plain))
    with pytest.raises(ValueError, match="stochastic_rounding is for bfloat16"):
        train(rounded_run(device, torch.float16), [0])


def test_exact_values_stay():
    values = torch.tensor([0.0, -0.0, 1.5, -2.0, math.inf, -math.inf, math.nan]).repeat(100)
    assert_same(round_stochastically(values, 0, 1), values.bfloat16())
