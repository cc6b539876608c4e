"""What other libraries' trainers do to an optimizer between its steps."""

import gc
import weakref

import pytest
import torch

from bnb_core import optim
from bnb_core.backends import backend_for
from bnb_core.ops import optim as ops
from optim.runs import FAMILIES, assert_same, contents, make, members, noise, offload, parameters, through_a_file, train

RANK = 16


class LowRank(optim.Optimizer2State):
    """Steps a zeroed stand-in of another shape for each matrix, as GaLore does."""

    def __init__(self, params):
        super().__init__("adam", params, lr=0.01, optim_bits=8, min_8bit_size=256)

    @torch.no_grad()
    def step(self, closure=None):
        if not self.initialized:
            self.check_overrides()
            self.to_gpu()
            self.initialized = True
        for pindex, p in enumerate((group := self.param_groups[0])["params"]):
            self.state[p].setdefault("step", 0)
            whole, grad = p.data, p.grad[:, :RANK].contiguous()
            p.data = torch.zeros_like(grad)
            p.grad = grad
            if "state1" not in self.state[p]:
                self.init_state(group, p, 0, pindex)
            self.prefetch_state(p)
            self.update_step(group, p, 0, pindex)
            whole[:, :RANK] += p.data
            p.data = whole


def test_a_subclass_steps_a_stand_in_and_resumes(device):
    shapes = [(33, 129), (8, 64)]
    unbroken = LowRank(parameters(device, shapes=shapes))
    trained = train(unbroken, range(2))
    narrow = [torch.nn.Parameter(p.detach()[:, :RANK].clone()) for p in parameters(device, shapes=shapes)]
    plain = optim.Adam8bit(narrow, lr=0.01, min_8bit_size=256)
    for step in range(2):
        for i, (p, shape) in enumerate(zip(narrow, shapes, strict=True)):
            p.grad = noise(shape, 1000 * step + i)[:, :RANK].contiguous().to(device)
        plain.step()
    torch.testing.assert_close([p[:, :RANK] for p in trained], narrow)

    resumed = LowRank([torch.nn.Parameter(p.detach().clone()) for p in trained])
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    train(resumed, range(2, 4))
    train(unbroken, range(2, 4))
    assert_same(contents(resumed), contents(unbroken))


@pytest.mark.parametrize("family", FAMILIES)
def test_offloaded_state_needs_no_new_batches(family, device, monkeypatch):
    moved, still = (make(f"{family}8bit", parameters(device, shapes=[(4096,)] * 3)) for _ in range(2))
    train(still, range(4))
    train(moved, [0])
    backend, prepared = type(backend_for(members(moved)[0])), []
    prepare = backend.prepare_step
    monkeypatch.setattr(backend, "prepare_step", lambda *given: prepared.append(given[2]) or prepare(*given))
    for step in range(1, 4):
        offload(moved)
        train(moved, [step])
    assert [len(batch.params) for batch in prepared] == [3]
    assert_same(contents(moved), contents(still))


def test_steps_in_chunks_keep_their_plans(device, monkeypatch):
    """An offloading trainer hides all gradients but those whose state is on the device."""
    chunked, whole = (make("AdamW8bit", parameters(device, shapes=[(4096,)] * 4)) for _ in range(2))
    params = members(chunked)
    for step in range(3):
        grads = [p.grad for p in train(whole, [step])]
        for chunk in ((0, 1), (2, 3)):
            for i, p in enumerate(params):
                p.grad = grads[i] if i in chunk else None
            chunked.step()
        monkeypatch.setattr(ops, "check_batch", None)
    assert_same(contents(chunked), contents(whole))


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedLion32bit", "LAMB8bit", "PytorchLARS"])
def test_a_replaced_parameter_is_freed(name, device):
    optimizer = make(name, parameters(device))
    train(optimizer, [0])
    params, retired = optimizer.param_groups[0]["params"], []
    for step in range(3):
        old = [params[0], params[0].grad, *optimizer.state.pop(params[0]).values()]
        retired += [weakref.ref(t) for t in old if torch.is_tensor(t) and t.shape == params[0].shape]
        params[0] = torch.nn.Parameter(params[0].detach().clone())
        del old
        gc.collect(0)
        assert not any(alive() is not None for alive in retired)
        train(optimizer, [step])


def test_a_subclass_that_only_wraps_step_still_refuses_state_of_another_size():
    class Logged(optim.AdamW8bit):
        def step(self, closure=None):
            return super().step(closure)

    train(other := make("AdamW8bit", parameters("cpu", shapes=[(5000,), (7,)])), [0])
    optimizer = Logged(parameters("cpu"))
    optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="state1 must hold 4257"):
        train(optimizer, [1])
    assert_same(members(optimizer), parameters("cpu"))
