"""Saving, loading and copying."""

import copy
import copyreg
import itertools
import pickle

import pytest
import torch

from bnb_core import optim
from bnb_core.nn import Embedding
from optim.runs import (
    CLASSES,
    SHAPES,
    assert_same,
    contents,
    flat,
    make,
    members,
    parameters,
    share_of_move,
    through_a_file,
    train,
)

NESTED = "__bnb_optimizer_quant_state__"
ONE_STATE = ["SGD", "Lion", "RMSprop", "Adagrad", "Muon"]


def twin(optimizer, name, **options):
    return make(name, [torch.nn.Parameter(p.detach().clone()) for p in members(optimizer)], **options)


def assert_continue_alike(first, second):
    train(first, range(10, 12))
    train(second, range(10, 12))
    assert_same(contents(first), contents(second))


@pytest.fixture
def trained(device):
    optimizer = make("AdamW8bit", parameters(device, torch.bfloat16))
    train(optimizer, range(2))
    return optimizer


@pytest.mark.parametrize("name", CLASSES)
def test_resuming_is_exact(name, device):
    large_enough_to_page = [(100_003,)] if "Paged" in name else []
    unbroken = make(name, parameters(device, torch.bfloat16, SHAPES + large_enough_to_page))
    train(unbroken, range(2))
    resumed = twin(unbroken, name, lr=5.0)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_continue_alike(resumed, unbroken)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, pytest.param(lambda o: through_a_file(o, weights_only=False, map_location=None), id="pickle")],
)
@pytest.mark.parametrize("name", ["PagedAdEMAMix8bit", "LARS32bit", "PytorchLARS"])
def test_a_copy_goes_on_alone(name, duplicate, manager, device):
    optimizer = make(name, params := parameters(device))
    manager.override_config(params[1], "lr", 0.5)
    train(optimizer, range(2))
    assert_continue_alike(duplicate(optimizer), optimizer)


@pytest.mark.parametrize("name", ["Adam8bit", "LARS32bit"])
def test_unpickles_what_bitsandbytes_keeps(name):
    optimizer = make(name, parameters("cpu"))
    train(optimizer, range(2))

    class Theirs:
        def __reduce__(self):
            kept = torch.optim.Optimizer.__getstate__(optimizer)
            return copyreg._reconstructor, (type(optimizer), object, None), kept

    assert_continue_alike(pickle.loads(pickle.dumps(Theirs())), optimizer)


def test_saving_leaves_live_state_flat_and_loading_copies(trained):
    saved = trained.state_dict()
    assert saved["state"][0].keys() == {"step", NESTED}
    assert NESTED not in trained.state[members(trained)[0]]
    before = through_a_file(saved["state"])
    resumed = twin(trained, "AdamW8bit")
    resumed.load_state_dict(saved)
    train(resumed, [2])
    assert_same(through_a_file(saved["state"]), before)


def test_loads_the_flat_layout_with_tensor_steps(trained):
    saved = through_a_file(trained.state_dict())
    saved["state"] = {i: {"step": torch.tensor(2.0), **state[NESTED]} for i, state in saved["state"].items()}
    resumed = twin(trained, "AdamW8bit")
    resumed.load_state_dict(saved)
    assert_continue_alike(resumed, trained)


def test_state_may_wait_on_the_host(trained):
    resumed = twin(trained, "AdamW8bit")
    resumed.load_state_dict(through_a_file(trained.state_dict()), move_to_device=False)
    assert resumed.state[members(resumed)[0]]["state1"].is_cpu
    assert_continue_alike(resumed, trained)


def test_bit_width_is_that_of_the_checkpoint(trained):
    resumed = twin(trained, "AdamW32bit")
    resumed.load_state_dict(trained.state_dict())
    assert_continue_alike(resumed, trained)


def test_block_size_2048_is_converted_without_loss(trained):
    saved = through_a_file(trained.state_dict())
    old = saved["state"][0][NESTED]
    old["absmax1"], old["absmax2"] = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([4.0, 5.0, 6.0])
    trained.load_state_dict(saved)
    new, index = trained.state[members(trained)[0]], torch.arange(33 * 129)
    for n in "12":
        assert_same(new[f"state{n}"].cpu(), old[f"state{n}"])
        assert_same(new[f"absmax{n}"].cpu()[index // 256], old[f"absmax{n}"][index // 2048])
    assert flat(train(trained, [2])).isfinite().all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        pytest.param({"absmax1": torch.ones(16)}, "fits neither block size", id="absmax-one-short"),
        pytest.param({"absmax2": torch.ones(67)}, "fits neither block size", id="block-size-64"),
        pytest.param({"max1": torch.ones(1)}, "block_wise=False", id="not-blockwise"),
        pytest.param({"state1": torch.zeros(33, 128, dtype=torch.uint8)}, r"shape \(33, 129\)", id="another-size"),
        pytest.param({"state2": torch.zeros(129, 33, dtype=torch.uint8)}, r"shape \(33, 129\)", id="transposed"),
        pytest.param({"state1": torch.zeros(33, 129)}, "must be torch.uint8", id="cast"),
        pytest.param({"qmap1": torch.ones(16)}, "qmap1", id="short-book"),
        pytest.param({"qmap1": -torch.arange(256.0)}, "does not ascend", id="shuffled-book"),
        pytest.param({"absmax1": None}, "absmax1 is None", id="not-a-tensor"),
        pytest.param({"step": -1}, "step is -1", id="negative-step"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(change, cause, trained):
    saved = through_a_file(trained.state_dict())
    saved["state"][0][NESTED].update(change)
    saved["param_groups"][0]["lr"] = 5.0
    before = contents(trained)
    with pytest.raises(ValueError, match=f"parameter 0: .*{cause}"):
        trained.load_state_dict(saved)
    assert_same(contents(trained), before)
    assert trained.param_groups[0]["lr"] == 1e-2


@pytest.mark.parametrize("other", [optim.Lion8bit, optim.AdEMAMix8bit, torch.optim.Adamax, torch.optim.NAdam])
def test_another_optimizers_checkpoint_is_refused(other, trained):
    train(stranger := other(parameters("cpu")), [0])
    with pytest.raises(ValueError, match="Cannot load the optimizer state"):
        trained.load_state_dict(stranger.state_dict())


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(("saver", "loader"), list(itertools.permutations(ONE_STATE, 2)))
def test_another_rule_with_as_many_states_is_refused(saver, loader, bits):
    stranger, optimizer = (make(f"{each}{bits}bit", parameters("cpu", shapes=SHAPES[:1])) for each in (saver, loader))
    train(stranger, [0])
    with pytest.raises(ValueError, match=r"Cannot load the optimizer state.*kind of optimizer"):
        optimizer.load_state_dict(stranger.state_dict())
    assert not optimizer.state


def test_plain_lars_loads_only_torchs_sgd_and_itself():
    optimizer = make("PytorchLARS", parameters("cpu"))
    train(stranger := make("LARS8bit", parameters("cpu")), [0])
    with pytest.raises(ValueError, match="kind of optimizer"):
        optimizer.load_state_dict(stranger.state_dict())
    train(theirs := torch.optim.SGD(parameters("cpu"), lr=0.1, momentum=0.5), [0])
    optimizer.load_state_dict(through_a_file(theirs.state_dict()))
    train(optimizer, [1])
    train(theirs, [1])
    torch.testing.assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize(
    ("name", "saved", "given"),
    [
        pytest.param("SGD8bit", {"dampening": 0.1}, {}, id="dampening"),
        pytest.param("Lion8bit", {"betas": (0.99, 0.9)}, {}, id="falling-betas"),
        pytest.param("Adagrad8bit", {"eps": 0}, {}, id="no-eps"),
        pytest.param("RMSprop8bit", {"eps": 0}, {"eps": 0}, id="unusual-alike"),
    ],
)
def test_unusual_options_are_not_taken_for_another_rule(name, saved, given):
    train(unbroken := make(name, parameters("cpu"), **saved), [0])
    resumed = twin(unbroken, name, **given)
    resumed.load_state_dict(unbroken.state_dict())
    assert_continue_alike(resumed, unbroken)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1.1e-3), (8, 0.05)])
@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        pytest.param(torch.optim.AdamW, "AdamW", {"betas": (0.8, 0.9)}, id="adamw"),
        pytest.param(torch.optim.Adam, "Adam", {"weight_decay": 5}, id="adam", marks=pytest.mark.torch_since("2.7")),
        pytest.param(torch.optim.SGD, "SGD", {"momentum": 0.5, "dampening": 0.3}, id="sgd"),
        pytest.param(torch.optim.SGD, "SGD", {"momentum": 0.5, "nesterov": True}, id="nesterov"),
        pytest.param(torch.optim.RMSprop, "RMSprop", {"alpha": 0.5}, id="rmsprop"),
        pytest.param(torch.optim.Adagrad, "Adagrad", {}, id="adagrad"),
    ],
)
def test_a_checkpoint_of_torch_is_converted(theirs, ours, options, bits, tolerance, device):
    unbroken = theirs(parameters(device), **{"lr": 0.01, "weight_decay": 0.1} | options)
    start = [p.detach().clone() for p in train(unbroken, range(3))]
    resumed = twin(unbroken, f"{ours}{bits}bit", lr=5.0)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert resumed.state[members(resumed)[0]]["state1"].element_size() == bits // 8
    assert share_of_move(train(resumed, range(3, 6)), train(unbroken, range(3, 6)), start) < tolerance


def test_bfloat16_moments_of_torch_are_converted(trained):
    train(theirs := torch.optim.AdamW(members(trained)), [0])
    trained.load_state_dict(theirs.state_dict())
    small = members(trained)[1]
    assert_same(trained.state[small]["state2"], theirs.state[small]["exp_avg_sq"].float())
    assert trained.state[small]["step"] == 1


@pytest.mark.parametrize("option", ["amsgrad", "maximize"])
def test_an_option_of_torch_that_cannot_be_honoured_is_refused(option, trained):
    train(theirs := torch.optim.AdamW(parameters("cpu"), **{option: True}), [0])
    with pytest.raises(ValueError, match="Cannot load the optimizer state"):
        trained.load_state_dict(theirs.state_dict())


def test_another_number_of_parameters_is_refused(trained):
    with pytest.raises(ValueError, match="size of optimizer's group"):
        make("AdamW8bit", members(trained)[1:]).load_state_dict(trained.state_dict())


def test_hooks_see_the_stored_format_and_the_loaded_state(trained):
    seen = []
    trained.register_state_dict_post_hook(lambda _, saved: seen.append(NESTED in saved["state"][0]))
    trained.register_load_state_dict_pre_hook(lambda _, saved: seen.append(NESTED in saved["state"][0]))
    trained.register_load_state_dict_post_hook(lambda o: seen.append("state1" in o.state[members(o)[0]]))
    trained.load_state_dict(trained.state_dict())
    assert seen == [True, True, True]


def test_float32_moments_load_at_the_width_that_a_module_asks_for():
    """`FullyShardedDataParallel` marks its parameters so, and their state is then saved without a width."""
    table = Embedding(64, 64)
    table.weight._fsdp_flattened = True
    first, second = (optim.AdamW8bit(table.parameters()) for _ in range(2))
    table.weight.grad = torch.randn(64, 64)
    first.step()
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(
        second.state[table.weight]["state1"], first.state[table.weight]["state1"], rtol=0, atol=0
    )


def test_a_copy_made_before_the_first_step_keeps_module_overrides():
    table = Embedding(64, 64)
    copied = copy.deepcopy(optim.AdamW8bit(table.parameters()))
    (weight,) = members(copied)
    weight.grad = torch.ones_like(weight)
    copied.step()
    assert copied.state[weight]["state1"].dtype is torch.float32


def test_a_state_buffer_is_zeros_in_the_parameters_shape(device):
    weight = torch.nn.Parameter(torch.ones(3, 5, device=device))
    buffer = optim.AdamW8bit([weight]).get_state_buffer(weight, torch.uint8)
    torch.testing.assert_close(buffer, torch.zeros(3, 5, dtype=torch.uint8, device=device))
