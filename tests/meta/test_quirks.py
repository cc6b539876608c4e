"""What clients rely on that is no part of the API. tests/clients runs the clients themselves."""

import inspect
import pickle

import pytest
import torch
from bitsandbytes.optim.optimizer import Optimizer1State, Optimizer2State

import bitsandbytes as bnb

CLASSES = [each for each in vars(bnb.nn).values() if isinstance(each, type)]


@pytest.mark.parametrize("kind", [*CLASSES, bnb.functional.QuantState], ids=lambda kind: kind.__name__)
def test_classes_come_from_bitsandbytes(kind):
    assert kind.__module__ == ("bitsandbytes.nn.modules" if kind in CLASSES else "bitsandbytes.functional")
    assert pickle.loads(pickle.dumps(kind)) is kind


def test_every_base_of_an_optimizer_does_too():
    assert {base.__module__.split(".")[0] for base in bnb.optim.AdamW8bit.__mro__[:-2]} == {"bitsandbytes"}


def test_nn_modules_is_a_module_of_its_own(monkeypatch):
    original = bnb.nn.Linear4bit
    monkeypatch.setattr(bnb.nn.modules, "Linear4bit", type("Linear4bit", (original,), {}))
    assert bnb.nn.Linear4bit is original
    assert type(pickle.loads(pickle.dumps(original(64, 8)))) is original
    assert bnb.nn.modules.QuantState is bnb.functional.QuantState


COMMON = 1e-3, (0.9, 0.99), 1e-8, 0.0, 8, None, 4096


@pytest.mark.parametrize(("base", "rule"), [(Optimizer1State, "momentum"), (Optimizer2State, "adam")])
@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        pytest.param((100, True), (0.0, False, False), id="old-defaults"),
        pytest.param((100, True, 0.5, True, True), (0.5, True, True), id="old-with-the-rest"),
        pytest.param((0.5, True, True), (0.5, True, True), id="present"),
        pytest.param((100.0, True), (100.0, True, False), id="a-float-is-max_unorm"),
        pytest.param((1, True), (1, True, False), id="so-is-another-integer"),
        pytest.param((100, False), (100, False, False), id="and-100-without-True"),
    ],
)
def test_positional_arguments(base, rule, rest, expected):
    optimizer = base(rule, [torch.nn.Parameter(torch.ones(4))], *COMMON, *rest)
    assert (optimizer.args.max_unorm, optimizer.args.skip_zeros, optimizer.is_paged) == expected
    assert "percentile_clipping" not in inspect.signature(base.__init__).parameters


@pytest.mark.parametrize("options", [{"percentile_clipping": 5}, {"block_wise": False}], ids=str)
def test_removed_options_are_refused(options):
    class Old(Optimizer2State):
        def __init__(self, params, percentile_clipping=100, block_wise=True):
            super().__init__("adam", params, *COMMON, percentile_clipping, block_wise)

    with pytest.raises(ValueError, match=r"bitsandbytes 0\.50 removed both"):
        Old([torch.nn.Parameter(torch.ones(4))], **options)


def test_a_client_can_move_paged_state_itself(device):
    p = torch.nn.Parameter(torch.ones(512, 256, device=device))
    p.grad, optimizer = torch.ones_like(p), bnb.optim.PagedAdEMAMix8bit([p])
    optimizer.step()
    state = optimizer.state[p]
    assert state.keys() - {"step"} <= optimizer.non_castable_tensor_keys
    buffer = optimizer._get_state_double_buffer(p, torch.uint8)
    assert (buffer.shape, getattr(buffer, "is_paged", False)) == (state["state1"].shape, device == "cuda")
