"""Behaviour as a torch optimizer, and as a base class."""

import math

import pytest
import torch

from bnb_core import optim
from optim.runs import assert_same, contents, flat, make, noise, parameters, set_gradients, share_of_move, train


def test_parameters_without_gradients_fall_behind(device):
    shapes = [(4100,), (4100,), (), (0, 3)]
    together, alone = parameters(device, shapes=shapes), parameters(device, shapes=shapes)
    optimizers = [make("AdamW8bit", together), *(make("AdamW8bit", [p]) for p in alone)]
    for step, absent in enumerate([0, 0, 1, None, None, 2]):
        for params in (together, alone):
            set_gradients(params, step)
            if absent is not None:
                params[absent].grad = None
        for optimizer in optimizers:
            optimizer.step()
    assert [optimizers[0].state[p]["step"] for p in together] == [4, 5, 5, 6]
    assert_same(flat(together), flat(alone))


@pytest.mark.parametrize("lr", [0.1, pytest.param(torch.tensor(0.1), id="tensor")])
def test_a_scheduler_sets_rate_and_momentum(lr, device):
    def run(optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=6)
        for step in range(5):
            params = train(optimizer, [step])
            scheduler.step()
        return params

    ours = run(optim.SGD(parameters(device), lr=lr * 1, momentum=0.9))
    exact = run(torch.optim.SGD(parameters("cpu", torch.float64), lr=0.1, momentum=0.9))
    assert share_of_move(ours, exact, parameters("cpu")) < 1e-5


def test_grad_scaler_skips_an_overflow(device):
    scaled, plain = make("AdamW8bit", params := parameters(device)), make("AdamW8bit", parameters(device))
    scaler = torch.amp.GradScaler(device)
    for step, factor in [(0, 1.0), (7, math.inf), (1, 1.0)]:
        scaled.zero_grad()
        loss = sum((p * noise(p.shape, 1000 * step + i).to(p)).sum() for i, p in enumerate(params))
        scaler.scale(loss * factor).backward()
        scaler.step(scaled)
        scaler.update()
    train(plain, range(2))
    assert_same(contents(scaled), contents(plain))


@pytest.mark.parametrize("name", ["PagedAdamW8bit", "PytorchLARS"])
def test_closure_and_hooks(name, device):
    optimizer, events = make(name, params := parameters(device)), []
    optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
    optimizer.register_step_post_hook(lambda *_: events.append("post"))

    def closure():
        events.append("closure")
        loss = params[0].square().sum()
        loss.backward()
        return loss.detach()

    assert optimizer.step(closure) > params[0].square().sum()
    assert events == ["pre", "closure", "post"]


def test_an_added_group_has_its_own_settings_and_steps(device):
    optimizer = make("AdamW8bit", first := parameters(device))
    train(optimizer, [0])
    optimizer.add_param_group({"params": (added := parameters(device)), "lr": 0.5})
    optimizer.zero_grad()
    set_gradients(added, 0)
    optimizer.step()
    assert_same(flat(added), flat(train(make("AdamW8bit", parameters(device), lr=0.5), [0])))
    assert optimizer.state[first[0]]["step"] == 1


def test_replaced_data_and_state_are_followed(device):
    moved, still = make("AdamW8bit", parameters(device)), make("AdamW8bit", parameters(device))
    param = train(moved, range(2))[0]
    retired = [param.data, *moved.state[param].values()]
    param.data = param.data.clone()
    train(moved, [2])
    for key in ("state1", "absmax2"):
        moved.state[param][key].data = moved.state[param][key].clone()
        train(moved, [3])
    train(still, [0, 1, 2, 3, 3])
    assert_same(contents(moved), contents(still))
    assert not torch.equal(retired[0], param)


def test_autograd_notices_a_step(device):
    (param,) = parameters(device, shapes=[(8,)])
    loss = param.square().sum()
    train(make("Adam", [param]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step_is_the_same():
    compiled, eager = make("AdamW8bit", params := parameters("cpu")), make("AdamW8bit", parameters("cpu"))
    step = torch.compile(lambda: compiled.step(), backend="eager")
    for number in range(2):
        set_gradients(params, number)
        step()
    train(eager, range(2))
    assert_same(contents(compiled), contents(eager))


@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        pytest.param(lambda p, s: setattr(p, "grad", p.grad.to_sparse()), RuntimeError, "sparse", id="sparse"),
        pytest.param(lambda p, s: s.update(absmax1=s["absmax1"][:-1]), ValueError, "absmax1 must hold 17", id="short"),
        pytest.param(lambda p, s: s.update(state2=s["state2"].float()), ValueError, "state2 must hold", id="cast"),
        pytest.param(lambda p, s: s.pop("absmax2"), ValueError, "lacks 'absmax2'", id="missing"),
        pytest.param(lambda p, s: setattr(p.grad, "data", p.grad[:5]), ValueError, "gradient must", id="short-grad"),
        pytest.param(lambda p, s: setattr(p, "data", p.data.double()), ValueError, "dtype must", id="float64"),
        pytest.param(lambda p, s: setattr(p, "data", p.data[0].expand_as(p)), ValueError, "expanded", id="expanded"),
    ],
)
def test_a_refused_step_changes_nothing(spoil, error, cause, device):
    optimizer = make("AdamW8bit", [{"params": parameters(device)}, {"params": (last := parameters(device))}])
    train(optimizer, range(2))
    spoil(last[0], optimizer.state[last[0]])
    before = [flat(optimizer.param_groups[0]["params"] + last), [s["step"] for s in optimizer.state.values()]]
    with pytest.raises(error, match=cause):
        optimizer.step()
    assert_same(
        [flat(optimizer.param_groups[0]["params"] + last), [s["step"] for s in optimizer.state.values()]], before
    )


@pytest.mark.parametrize("name", ["Adam8bit", "PytorchLARS"])
def test_a_sparse_gradient_creates_no_state(name):
    dense, sparse = torch.nn.Linear(4, 4), torch.nn.Embedding(8, 4, sparse=True)
    dense(sparse(torch.tensor([1]))).sum().backward()
    optimizer = make(name, [*dense.parameters(), sparse.weight])
    with pytest.raises(RuntimeError, match="sparse=False"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_steps_twice(device):
    twice, once = parameters(device), parameters(device)
    set_gradients(twice, 0)
    make("Adam8bit", twice * 2).step()
    assert_same(flat(twice), flat(train(make("Adam8bit", once), [0, 0])))


class OwnUpdate(optim.AdamW8bit):
    def update_step(self, group, p, gindex, pindex):
        self.calls.append(pindex)
        super().update_step(group, p, gindex, pindex)


class OwnStep(optim.Optimizer2State):
    """Steps as subclasses in other libraries do."""

    def step(self, closure=None):
        if not self.initialized:
            self.check_overrides()
            self.to_gpu()
            self.initialized = True
        for gindex, group in enumerate(self.param_groups):
            for pindex, p in enumerate(group["params"]):
                if "state1" not in self.state[p]:
                    self.init_state(group, p, gindex, pindex)
                self.prefetch_state(p)
                self.update_step(group, p, gindex, pindex)


def test_subclasses_step_one_parameter_at_a_time(device):
    own_update = OwnUpdate(parameters(device), lr=1e-2, weight_decay=0.1)
    own_update.calls = []
    own_step = OwnStep("adam", parameters(device), lr=1e-2, weight_decay=0.1, optim_bits=8, is_paged=True)
    batched = make("AdamW8bit", parameters(device))
    for optimizer in (own_update, own_step, batched):
        train(optimizer, range(2))
    assert own_update.calls == [0, 1, 0, 1]
    assert_same(contents(own_update), contents(batched))
    assert_same(contents(own_step), contents(batched))
