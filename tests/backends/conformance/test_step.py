"""What an optimizer step computes, on every backend: against torch in float64, and against the reference."""

import math

import pytest
import torch

from bnb_core import functional as F
from bnb_core import optim
from bnb_core.backends import Backend, backend_for, using
from bnb_core.backends.reference import blocks
from optim.runs import (
    DTYPES,
    FAMILIES,
    assert_same,
    contents,
    flat,
    make,
    noise,
    parameters,
    set_gradients,
    share_of_move,
    train,
)

ZERO_CODE = 127
# Several chunks with a ragged end, whole blocks, and less than a block.
SHAPES = [(70_001,), (16, 256), (3,)]


@pytest.mark.parametrize(
    ("name", "options", "torch_name", "only_ours"),
    [
        pytest.param("AdamW", {}, "AdamW", {}, id="adamw"),
        pytest.param("Adam", {"betas": (0.0, 0.5)}, "AdamW", {}, id="adam-decay-is-decoupled"),
        pytest.param("LAMB", {}, "Adam", {"adam_w_mode": False, "max_unorm": 0}, id="lamb-decays-gradient"),
        pytest.param("SGD", {"momentum": 0.9}, "SGD", {}, id="sgd"),
        pytest.param("SGD", {"momentum": 0.9, "nesterov": True}, "SGD", {}, id="nesterov"),
        pytest.param("LARS", {"momentum": 0.9, "dampening": 0.3}, "SGD", {"max_unorm": 0}, id="dampening"),
        pytest.param("RMSprop", {"alpha": 0.9}, "RMSprop", {}, id="rmsprop"),
        pytest.param("Adagrad", {}, "Adagrad", {}, id="adagrad"),
        pytest.param("PytorchLARS", {"momentum": 0}, "SGD", {"max_unorm": 0}, id="lars-without-momentum"),
        pytest.param("PytorchLARS", {"momentum": 0.9, "nesterov": True}, "SGD", {"max_unorm": 0}, id="lars-nesterov"),
    ],
)
def test_follows_torch(name, options, torch_name, only_ours, device):
    options = {"lr": 1e-2, "weight_decay": 0.1, **options}
    ours = train(getattr(optim, name)(parameters(device), **options, **only_ours), range(5))
    exact = train(getattr(torch.optim, torch_name)(parameters("cpu", torch.float64), **options), range(5))
    # Decaying after the step, where torch's AdamW decays before it, shortens the step by lr * weight_decay.
    assert share_of_move(ours, exact, parameters("cpu")) < (1.1e-3 if torch_name == "AdamW" else 1e-5)


def test_without_bias_correction(device):
    (param,) = parameters(device, shapes=[(300,)])
    before = param.detach().clone()
    train(optim.LAMB([param], lr=1e-2, bias_correction=False, max_unorm=0, eps=0), [0])
    torch.testing.assert_close(param.detach(), before - 1e-2 * 0.1 / math.sqrt(0.001) * param.grad.sign())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_8bit_follows_32bit(family, dtype, device):
    # Steps must be well above a bfloat16 ulp, and LARS clips them to a fiftieth.
    lr = 5.0 if family == "LARS" else 0.1
    narrow, wide = (train(make(f"{family}{b}bit", parameters(device, dtype), lr=lr), range(5)) for b in (8, 32))
    assert share_of_move(narrow, wide, parameters("cpu", dtype)) < (0.15 if family == "Lion" else 0.05)


@pytest.mark.parametrize("name", ["LAMB8bit", "LAMB32bit", "LARS8bit", "LARS32bit", "PytorchLARS"])
def test_each_parameter_is_clipped_by_its_own_norm(name, device):
    params = parameters(device, shapes=[(70_001,), (5000,), (9,)])
    before = [p.detach().clone() for p in params]
    train(make(name, params, lr=0.5, weight_decay=0), [0])
    max_unorm = 1.0 if "LAMB" in name else 0.02
    for p, start in zip(params, before, strict=True):
        torch.testing.assert_close((p.detach() - start).norm(), 0.5 * max_unorm * start.norm(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdEMAMix8bit"])
def test_8bit_adam_drops_a_non_finite_gradient(name, bad, device):
    optimizer = make(name, parameters(device))
    param = train(optimizer, [0])[0]
    before = param.detach().flatten().clone()
    param.grad.view(-1)[[5, 4256]] = bad
    optimizer.step()
    state = optimizer.state[param]
    assert (param.flatten() == before).nonzero().flatten().tolist() == [5, 4256]
    assert (state["state1"].view(-1, param.numel())[:, [5, 4256]] == ZERO_CODE).all()
    assert (state["state2"].view(-1)[[5, 4256]] == 0).all()
    assert flat([param, state["absmax1"], state["absmax2"]]).isfinite().all()


@pytest.mark.parametrize(("name", "spoiled"), [("Adam32bit", [300]), ("Lion8bit", range(256, 512))])
def test_elsewhere_a_nan_spoils_at_most_its_block(name, spoiled, device):
    optimizer = make(name, params := parameters(device))
    set_gradients(params, 0)
    params[0].grad.view(-1)[300] = math.nan
    optimizer.step()
    assert flat(train(optimizer, [1])).isnan().nonzero().flatten().tolist() == list(spoiled)


@pytest.mark.parametrize("huge", [1e22, -3e38])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdEMAMix8bit", "LAMB8bit", "RMSprop8bit", "Adagrad8bit"])
def test_a_gradient_whose_square_overflows_is_dropped(name, huge, device):
    def run(value):
        # Without a state or a gradient, those elements stay at zero, which is what dropping them gives.
        optimizer = make(name, params := parameters(device), weight_decay=0)
        for step in range(3):
            set_gradients(params, step)
            params[0].grad.view(-1)[[300, 4256]] = value if step == 1 else 0
            optimizer.step()
        return contents(optimizer)

    assert_same(run(huge), run(0))


@pytest.mark.parametrize("name", ["SGD8bit", "LARS8bit", "Lion8bit", "AdamW32bit", "Adagrad32bit"])
def test_elsewhere_a_huge_gradient_leaves_the_parameter_finite(name, device):
    optimizer = make(name, params := parameters(device))
    set_gradients(params, 0)
    params[0].grad.view(-1)[300] = 1e22
    optimizer.step()
    assert flat(train(optimizer, [1])).isfinite().all()


@pytest.mark.parametrize("name", ["Adam32bit", "Adam8bit", "AdEMAMix", "SGD32bit", "SGD8bit", "Lion32bit"])
def test_skip_zeros(name, device):
    optimizer = make(name, [{"params": parameters(device), "skip_zeros": True}])
    param = train(optimizer, [0])[0]
    before, state = param.detach().clone(), optimizer.state[param]["state1"]
    state_before = state.clone()
    param.grad[:8] = 0
    optimizer.step()
    assert_same(param.detach()[:8], before[:8])
    # The first four blocks are skipped whole, so even their codes stay.
    assert_same(state.view(-1)[:1024], state_before.view(-1)[:1024])
    assert (param[8:] != before[8:]).float().mean() > 0.99


def test_tiny_negative_momentum_keeps_its_sign(device):
    param = torch.nn.Parameter(torch.zeros(4096, device=device))
    param.grad = torch.zeros_like(param)
    param.grad[:4] = torch.tensor([1, -1e-12, 1e-12, 0])
    optimizer = optim.Adam8bit([param])
    optimizer.step()
    assert optimizer.state[param]["state1"][:4].tolist() == [255, ZERO_CODE - 1, ZERO_CODE, ZERO_CODE]
    assert (optimizer.state[param]["state1"][256:] == ZERO_CODE).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16bit_parameters_are_rounded_after_step_and_after_decay(dtype, device):
    (param,) = parameters(device, dtype, [(4096,)])
    before = param.detach().clone()
    train(optim.AdamW32bit([param], lr=2**-6, weight_decay=8, eps=0), [0])
    expected = (before - 2**-6 * param.grad.sign()) * 0.875
    # The direction is within a few fp32 ulps of one, which can tip a tie.
    assert (param != expected).float().mean() < 0.1
    assert (param != expected).sum() < (param != ((before.float() - 2**-6 * param.grad.sign()) * 0.875).to(dtype)).sum()


def test_state_takes_little_over_two_bytes_a_parameter(device):
    optimizer = optim.AdamW8bit(params := parameters(device, torch.bfloat16, [(16, 4096)] * 8))
    train(optimizer, [0])
    tensors = {t.data_ptr(): t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)}
    assert sum(t.nbytes for t in tensors.values()) <= 2.04 * sum(p.numel() for p in params)


@pytest.mark.parametrize("name", ["AdEMAMix8bit", "Lion32bit"])
def test_reference_strips_do_not_show(name, monkeypatch):
    def run():
        return flat(train(make(name, parameters("cpu", torch.bfloat16), stochastic_rounding=True), range(3)))

    whole = run()
    monkeypatch.setattr(blocks, "strip_length", lambda like: 512)
    assert_same(run(), whole)


LAYOUTS = {
    "channels-last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "every-third": lambda t: t.repeat_interleave(3, dim=1)[:, ::3],
    "odd-offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("strided", ["parameter", "gradient"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["AdamW8bit", "LARS32bit"])
def test_layout_does_not_matter(name, layout, strided, device):
    (plain,) = parameters(device, torch.bfloat16, [(24, 21, 3, 3)])
    arrange = LAYOUTS[layout]
    other = torch.nn.Parameter(arrange(plain.detach()) if strided == "parameter" else plain.detach().clone())
    strides, first, second = other.stride(), make(name, [plain], lr=0.5), make(name, [other], lr=0.5)
    for step in range(2):
        train(first, [step])
        other.grad = arrange(plain.grad) if strided == "gradient" else plain.grad
        second.step()
    assert_same(contents(second), contents(first))
    assert other.stride() == strides


def test_the_gaps_of_a_view_stay(device):
    base = noise((128, 100), 0).to(device)
    before = base.clone()
    param = torch.nn.Parameter(base[:, 5:55])
    param.grad = torch.ones((), device=device).expand_as(param)
    optim.Adam8bit([param]).step()
    assert (base != before).all(dim=0).tolist() == [5 <= column < 55 for column in range(100)]
    assert (base != before).sum() == param.numel()


def assert_step_matches_reference(name, dtype, device, books=None, **options):
    """Both take a step from the same state, so they can differ only beside a rounding threshold."""
    if type(backend_for(torch.empty(0, device=device))) is Backend:
        pytest.skip("this is the reference")
    kernel, reference = (make(name, parameters(device, dtype, SHAPES), **options) for _ in range(2))
    for optimizer in (kernel, reference):
        optimizer.name2qmap.update(books or {})
        train(optimizer, range(2))
    train(kernel, [2])
    with using(Backend(), device):
        train(reference, [2])
    for found, expected in zip(*(leaves(contents(optimizer)) for optimizer in (kernel, reference)), strict=True):
        if found.dtype is torch.float32:
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
        else:
            assert (found != expected).sum() <= math.ceil(found.numel() / 500)
            slack = {"rtol": 0, "atol": 1} if found.dtype is torch.uint8 else {"rtol": 2**-6, "atol": 2**-12}
            torch.testing.assert_close(found, expected, **slack)


def leaves(saved):
    params, states = saved
    nested = [state["__bnb_optimizer_quant_state__"] for state in states.values()]
    return [*params, *(tensors[key] for tensors in nested for key in sorted(tensors))]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_reference(family, bits, dtype, device):
    assert_step_matches_reference(f"{family}{bits}bit", dtype, device)


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion32bit"])
def test_rounds_at_random_as_the_reference_does(name, device):
    assert_step_matches_reference(name, torch.bfloat16, device, stochastic_rounding=True, seed=2**32 - 3)


def test_takes_codebooks_too_fine_for_a_lookup_table(device):
    books = {"dynamic": torch.linspace(-1, 1, 256), "udynamic": F.create_linear_map(signed=False).sqrt()}
    assert_step_matches_reference("SGD8bit", torch.float32, device, books)
    assert_step_matches_reference("Adam8bit", torch.float32, device, books)


@pytest.mark.parametrize("name", ["AdamW8bit", "LARS8bit"])
def test_many_tensors_of_mixed_types_step_as_each_would_alone(name, device):
    def params():
        sizes = [i % 300 for i in range(600)]
        return [torch.nn.Parameter(torch.full((n,), 0.5, dtype=DTYPES[n % 3], device=device)) for n in sizes]

    together, alone = params(), params()
    train(make(name, together, min_8bit_size=0), range(1))
    for index in (0, 1, 257, 479, 480, 599):
        alone[index].grad = together[index].grad
        make(name, [alone[index]], min_8bit_size=0).step()
        assert_same(together[index], alone[index])


@pytest.mark.parametrize("name", ["AdEMAMix8bit", "Lion8bit"])
def test_each_parameter_of_a_batch_has_its_own_codebooks(name, device):
    def start(numbers):
        params = [torch.nn.Parameter(torch.full((256,), 0.5, device=device)) for _ in numbers]
        optimizer = make(name, params, min_8bit_size=0)
        for index, (number, p) in enumerate(zip(numbers, params, strict=True)):
            p.grad = noise(256, number).to(device)
            optimizer.init_state(optimizer.param_groups[0], p, 0, index)
            for key, book in optimizer.state[p].items():
                if key == f"qmap{number % 3}":
                    optimizer.state[p][key] = torch.linspace(book[0], 1, 256, device=device)
        optimizer.step()
        optimizer.step()
        return [(p.detach(), optimizer.state[p]) for p in params]

    assert_same(start(range(9)), [start([number])[0] for number in range(9)])
