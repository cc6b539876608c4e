"""Saving and resuming through torch.distributed.checkpoint."""

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from distributed.training import (
    QLORA,
    Recipe,
    build,
    ddp,
    flat_fsdp1,
    fsdp1,
    fsdp2,
    load,
    optimizer_for,
    save,
    skip_unless_torch_shards,
    train,
)

BEFORE, AFTER = range(4), range(4, 8)
FLOAT_STORAGE = Recipe(storage=torch.float32)


def start(device, spread, recipe, seed):
    """The model to train, the model to save, and the optimizer."""
    model = spread(build(device, recipe, seed), device)
    return model, model.module if spread is ddp else model, optimizer_for(model)


def save_and_go_on(device, spread, recipe, folder, options=None):
    model, saved, optimizer = start(device, spread, recipe, seed=0)
    train(model, optimizer, BEFORE, device)
    save(saved, optimizer, folder, options)
    return train(model, optimizer, AFTER, device)


def resume(device, spread, recipe, folder, options=None):
    """Starts from other weights, so that all of them must come from the checkpoint."""
    model, saved, optimizer = start(device, spread, recipe, seed=1)
    load(saved, optimizer, folder, options)
    return train(model, optimizer, AFTER, device)


@pytest.mark.parametrize(
    ("spread", "recipe", "options"),
    [
        pytest.param(ddp, QLORA, None, id="ddp"),
        pytest.param(fsdp2, QLORA, None, id="fsdp2"),
        pytest.param(fsdp2, FLOAT_STORAGE, None, id="fsdp2-float-storage"),
        pytest.param(fsdp2, Recipe(bits=8), None, id="fsdp2-int8"),
        pytest.param(fsdp2, Recipe(bits=None), StateDictOptions(flatten_optimizer_state_dict=True), id="flattened"),
    ],
)
def test_the_curve_continues_exactly(ranks, tmp_path, spread, recipe, options):
    if spread is fsdp2:
        skip_unless_torch_shards(ranks, recipe)
    expected = ranks.run(save_and_go_on, spread, recipe, tmp_path, options)
    assert ranks.run(resume, spread, recipe, tmp_path, options) == expected


@pytest.mark.parametrize("grows", [True, False], ids=["two-to-four", "four-to-two"])
@pytest.mark.parametrize("recipe", [FLOAT_STORAGE, Recipe(bits=None)], ids=["qlora", "all-weights"])
def test_another_world_size(two_ranks, four_ranks, tmp_path, recipe, grows):
    first, second = (two_ranks, four_ranks) if grows else (four_ranks, two_ranks)
    expected = first.run(save_and_go_on, fsdp2, recipe, tmp_path)[0]
    assert second.run(resume, fsdp2, recipe, tmp_path)[0] == pytest.approx(expected, rel=1e-4)


def test_one_process_without_a_group_resumes(two_ranks, tmp_path):
    expected = two_ranks.run(save_and_go_on, fsdp2, FLOAT_STORAGE, tmp_path / "sharded")[0]
    dcp_to_torch_save(tmp_path / "sharded", tmp_path / "whole.pt")
    saved, model = torch.load(tmp_path / "whole.pt"), build("cpu", QLORA, seed=1)
    optimizer = optimizer_for(model)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    assert train(model, optimizer, AFTER, "cpu", alone=True) == pytest.approx(expected, rel=1e-4)


def shard_a_whole_checkpoint(device):
    whole = build(device, FLOAT_STORAGE)
    optimizer = optimizer_for(whole)
    train(whole, optimizer, BEFORE, device, alone=True)
    weights, state = get_state_dict(whole, optimizer)
    model, _, sharded = start(device, fsdp2, FLOAT_STORAGE, seed=1)
    with pytest.raises(RuntimeError, match="load before sharding"):
        model.load_state_dict(weights)
    options = StateDictOptions(full_state_dict=True)
    set_state_dict(model, sharded, model_state_dict=weights, optim_state_dict=state, options=options)
    return train(model, sharded, AFTER, device), train(whole, optimizer, AFTER, device, alone=True)


def test_ranks_resume_from_one_process(two_ranks):
    for curve, expected in two_ranks.run(shard_a_whole_checkpoint):
        assert curve == pytest.approx(expected, rel=1e-4)


def load_other_storage(device, folder):
    model, _, optimizer = start(device, fsdp2, Recipe(storage=torch.bfloat16), seed=0)
    save(model, optimizer, folder)
    model, _, optimizer = start(device, fsdp2, Recipe(storage=torch.float16), seed=0)
    with pytest.raises(CheckpointException, match="Size mismatch"):
        load(model, optimizer, folder)


def test_a_checkpoint_is_not_cast_to_another_storage(two_ranks, tmp_path):
    two_ranks.run(load_other_storage, tmp_path)


@pytest.mark.parametrize("spread", [fsdp1, flat_fsdp1])
def test_first_fsdp(two_ranks, four_ranks, tmp_path, spread):
    expected = two_ranks.run(save_and_go_on, spread, FLOAT_STORAGE, tmp_path)[0]
    assert two_ranks.run(resume, spread, FLOAT_STORAGE, tmp_path)[0] == pytest.approx(expected, rel=1e-4)
    assert four_ranks.run(resume, spread, FLOAT_STORAGE, tmp_path)[0] == pytest.approx(expected, rel=1e-3)
