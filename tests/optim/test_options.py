"""Each option is honoured or refused."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from bnb_core import optim
from optim.runs import CLASSES, assert_same, flat, make, parameters, train


def state_dtypes(optimizer):
    return [optimizer.state[p]["state1"].dtype for p in train(optimizer, [0])]


def two_large():
    return parameters("cpu", shapes=[(4096,), (4096,)])


@pytest.mark.parametrize("name", sorted(set(CLASSES) - {"PytorchLARS"}))
def test_a_class_is_what_its_name_says(name):
    optimizer = make(name, parameters("cpu", shapes=[(4096,), (4095,)]))
    assert optimizer.is_paged == ("Paged" in name)
    assert optimizer.args.optim_bits == (8 if "8bit" in name else 32)
    assert state_dtypes(optimizer) == [torch.uint8 if "8bit" in name else torch.float32, torch.float32]


@pytest.mark.parametrize(
    ("name", "options", "error", "cause"),
    [
        pytest.param("Adam", {"lr": -1}, ValueError, "lr must be", id="negative-lr"),
        pytest.param("Adam", {"eps": -1}, ValueError, "eps must be", id="negative-eps"),
        pytest.param("Lion", {"weight_decay": -1}, ValueError, "weight_decay must be", id="negative-decay"),
        pytest.param("Adam", {"betas": (0.9, 1.0)}, ValueError, "below 1", id="beta-of-one"),
        pytest.param("AdEMAMix", {"betas": (0.9, 0.99)}, ValueError, "3 numbers", id="too-few-betas"),
        pytest.param("Adam", {"betas": (0.9, 0.99, 0.5)}, ValueError, "2 numbers", id="too-many-betas"),
        pytest.param("Adam", {"optim_bits": 16}, NotImplementedError, "8 or 32", id="16-bits"),
        pytest.param("AdamW", {"amsgrad": True}, ValueError, "amsgrad", id="amsgrad"),
        pytest.param("LAMB8bit", {"amsgrad": True}, ValueError, "amsgrad", id="lamb-amsgrad"),
        pytest.param("PagedAdamW8bit", {"optim_bits": 8}, ValueError, "optim_bits=32", id="bits-of-an-8bit-class"),
        pytest.param("Adam32bit", {"optim_bits": 8}, ValueError, "optim_bits=32", id="bits-of-a-32bit-class"),
        pytest.param("Adagrad8bit", {"optim_bits": 32}, ValueError, "optim_bits=8", id="adagrad-bits"),
        pytest.param("LAMB8bit", {"max_unorm": 2.0}, ValueError, "max_unorm=1.0", id="lamb-8bit-clip"),
        pytest.param("Lion8bit", {"optim_bits": 8}, TypeError, "Lion8bit.*optim_bits", id="unlisted"),
        pytest.param("SGD", {"momentum": 0}, NotImplementedError, "momentum", id="sgd-without-momentum"),
        pytest.param("LARS", {"momentum": 0}, NotImplementedError, "momentum", id="lars-without-momentum"),
        pytest.param("SGD", {"nesterov": True, "dampening": 0.1}, ValueError, "Nesterov", id="dampened-nesterov"),
        pytest.param("PytorchLARS", {"nesterov": True, "momentum": 0}, ValueError, "Nesterov", id="bare-nesterov"),
        pytest.param("RMSprop", {"momentum": 0.9}, NotImplementedError, "momentum", id="rmsprop-momentum"),
        pytest.param("RMSprop", {"centered": True}, NotImplementedError, "centered", id="centered"),
        pytest.param("RMSprop", {"alpha": 0}, NotImplementedError, "alpha", id="zero-alpha"),
        pytest.param("Adagrad", {"lr_decay": 0.1}, ValueError, "lr_decay", id="lr-decay"),
        pytest.param("Adagrad", {"initial_accumulator_value": 1}, ValueError, "accumulator", id="accumulator"),
    ],
)
def test_refused(name, options, error, cause):
    with pytest.raises(error, match=cause):
        make(name, parameters("cpu"), **options)


@pytest.mark.parametrize("options", [{"maximize": True}, {"amsgrad": True}, {"lr": -1}], ids=str)
def test_a_refused_group_is_not_added(options):
    optimizer = optim.AdamW(parameters("cpu"))
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.add_param_group({"params": parameters("cpu"), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.5, "dampening": 0.2}),
        ("SGD", {"nesterov": True}),
        ("RMSprop", {"alpha": 0.5}),
        ("Adam", {"betas": "(0.5, 0.9)"}),
        ("Adam", {"optim_bits": 8, "min_8bit_size": 1}),
        ("LARS", {"max_unorm": 0.5}),
    ],
    ids=str,
)
def test_a_group_takes_the_constructors_options(name, options):
    def run(params, **given):
        return flat(train(make(name, params, **given), range(3)))

    by_group = run([{"params": parameters("cpu"), **options}])
    assert_same(by_group, run(parameters("cpu"), **options))
    assert not torch.equal(by_group, run(parameters("cpu")))


def test_args_replace_the_options():
    args = SimpleNamespace(optim_bits=8, min_8bit_size=1, max_unorm=0.0, skip_zeros=False)
    assert state_dtypes(optim.Adam(parameters("cpu"), args=args)) == [torch.uint8] * 2


def test_there_is_one_manager(manager):
    assert optim.GlobalOptimManager.get_instance() is manager
    with pytest.raises(RuntimeError, match="get_instance"):
        optim.GlobalOptimManager()


def test_an_override_reaches_only_its_parameter(manager, device):
    params = parameters(device, shapes=[(4096,)] * 3)
    manager.override_config(params[0], "optim_bits", 32)
    manager.override_config([params[1]], key_value_dict={"lr": 0.0})
    before = [p.detach().clone() for p in params]
    assert state_dtypes(optim.Adam8bit(params)) == [torch.float32, torch.uint8, torch.uint8]
    assert [torch.equal(p, start) for p, start in zip(params, before, strict=True)] == [False, True, False]


def test_identity_beats_position_which_survives_replacement(manager):
    old, new = two_large(), two_large()
    manager.override_config(old, key_value_dict={"optim_bits": 32, "lr": 0.5})
    manager.register_parameters(old)
    manager.override_config(new[1], "optim_bits", 8)
    optimizer = optim.Adam8bit(new)
    assert state_dtypes(optimizer) == [torch.float32, torch.uint8]
    assert optimizer.get_config(0, 1, optimizer.param_groups[0])["lr"] == 0.5
    assert state_dtypes(optim.Adam8bit(parameters("cpu", shapes=[(5000,)]))) == [torch.uint8]


def test_a_module_override_finds_the_current_parameter_and_does_not_leak(manager):
    module = torch.nn.Embedding(64, 64)
    manager.register_module_override(module, "weight", {"optim_bits": 32})
    (module.weight,) = parameters("cpu", shapes=[(64, 64)])
    assert state_dtypes(optim.Adam8bit(module.parameters())) == [torch.float32]
    other = optim.Adam8bit(parameters("cpu", shapes=[(64, 64)]))
    assert state_dtypes(other) == [torch.uint8]
    other.add_param_group({"params": module.parameters()})
    assert state_dtypes(other) == [torch.uint8, torch.float32]


def test_the_manager_keeps_nothing_alive(manager):
    module = torch.nn.Linear(2, 2)
    manager.register_module_override(module, "weight", {"optim_bits": 32})
    manager.override_config(module.bias, "lr", 1.0)
    watch = weakref.ref(module)
    del module
    gc.collect()
    assert watch() is None
    assert not manager.pid2config
