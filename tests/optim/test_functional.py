"""The functions and operators that step one parameter."""

import pytest
import torch

from bnb_core import functional as F
from optim.runs import assert_same, make, noise, parameters, train

CASES = [("AdamW", "adam"), ("AdEMAMix", "ademamix"), ("LARS", "lars"), ("Lion", "lion"), ("RMSprop", "rmsprop")]


def arguments(name, kernel, device):
    """An optimizer after one step, and the arguments that take a second from a copy of it."""
    optimizer = make(name, parameters(device)[:1], **{"t_alpha": None, "t_beta3": None} if "Mix" in name else {})
    (param,) = train(optimizer, [0])
    group = optimizer.param_groups[0]
    found = {"optimizer_name": kernel, "g": param.grad * 4, "gnorm_scale": 0.25, "p": param.detach().clone(), "step": 2}
    found |= {key: group[key] for key in ("lr", "eps", "weight_decay")} | {"alpha": group.get("alpha", 0.0)}
    found |= dict(zip(("beta1", "beta2", "beta3"), (*group["betas"], 0.0), strict=False))
    found |= dict.fromkeys(("state2", "qmap2", "absmax2") if "8bit" in name else ("state2", "unorm_vec"))
    return optimizer, found | {key: value.clone() for key, value in optimizer.state[param].items() if key != "step"}


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(("family", "kernel"), CASES)
def test_steps_as_the_class_does(family, kernel, bits, device):
    optimizer, given = arguments(f"{family}{bits}bit".replace("LARS8", "SGD8"), kernel, device)
    if bits == 8:
        F.optimizer_update_8bit_blockwise(**given)
    else:
        F.optimizer_update_32bit(**given, max_unorm=optimizer.args.max_unorm)
    (param,) = train(optimizer, [0])
    expected = {"p": param.detach(), **optimizer.state[param]}
    assert_same({key: given[key] for key in expected}, expected)


def test_the_operator_clips_by_a_given_norm(device):
    p, g, state = torch.zeros(500, device=device), noise(500, 0).to(device), torch.zeros(500, device=device)
    unorm = torch.zeros(1, device=device)
    torch.ops.bnb_core.optimizer_update_32bit("lars", g, p, state, None, unorm, 0.5, 3.0, 0.9, 0, 0, 0, 0, 0, 1, 1, 1)
    torch.testing.assert_close(p, -1.5 * g / g.norm())
    torch.testing.assert_close(unorm[0], g.square().sum())


@pytest.mark.parametrize(
    ("key", "change", "error", "cause"),
    [
        pytest.param("optimizer_name", lambda _: "adamax", ValueError, "optimizer_name", id="unknown-rule"),
        pytest.param("optimizer_name", lambda _: "ademamix", ValueError, "state1 must hold", id="half-the-state"),
        pytest.param("step", lambda _: 0, ValueError, "count from 1", id="step-zero"),
        pytest.param("beta2", lambda _: 1.0, ValueError, "below 1", id="beta-of-one"),
        pytest.param("state2", lambda _: None, ValueError, "state2 is None", id="no-state"),
        pytest.param("state1", lambda t: t.t(), ValueError, "contiguous", id="strided-state"),
        pytest.param("qmap2", lambda t: t[:16], ValueError, "qmap2 must hold 256", id="short-book"),
        pytest.param("absmax1", lambda t: t.to("meta"), RuntimeError, "one device", id="other-device"),
        pytest.param("g", lambda t: t.half(), ValueError, "dtype", id="gradient-dtype"),
        pytest.param("g", lambda t: t.to_sparse(), RuntimeError, "sparse", id="sparse"),
        pytest.param("g", lambda t: (t.untyped_storage().resize_(0), t)[1], RuntimeError, "no memory", id="released"),
    ],
)
def test_refused(key, change, error, cause, device):
    given = arguments("Adam8bit", "adam", device)[1]
    before = given["p"].clone()
    with pytest.raises(error, match=cause):
        F.optimizer_update_8bit_blockwise(**given | {key: change(given[key])})
    assert_same(given["p"], before)
