"""Optimizers on DTensor parameters, and their state under resharding."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from bnb_core import optim
from bnb_core._torch.sharding import local
from distributed.training import mesh_of

# Blocks of these never span two shards, and the last leaves some ranks nothing.
ALIGNED = [(9, 512), (5, 4, 256), (7,), (1, 4096)]
RAGGED = [(301, 24), (67, 67), (5003,), (3, 10, 200), (9, 512)]
LAYOUTS = {
    "rows": (None, [Shard(0)]),
    "columns": (None, [Shard(1)]),
    "replicas-of-rows": ((2, 2), [Replicate(), Shard(0)]),
    "rows-and-columns": ((2, 2), [Shard(0), Shard(1)]),
    "rows-of-rows": ((2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
}


def noise(shape, seed):
    """Rows differ a hundredfold in size, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.logspace(-1, 1, shape[0]).view(-1, *[1] * (len(shape) - 1))


def spreader(device, layout):
    if layout is None:
        return lambda tensor: tensor.to(device)
    sizes, placements = LAYOUTS[layout]
    mesh = mesh_of(device, sizes)
    return lambda tensor: DTensor.from_local(tensor.to(device), mesh).redistribute(placements=placements)


def make(name, shapes, spread):
    params = [torch.nn.Parameter(spread(noise(shape, 0))) for shape in shapes]
    return getattr(optim, name)(params, lr=0.01, **({"momentum": 0.9} if name.startswith(("SGD", "LARS")) else {}))


def step(optimizer, spread, seeds):
    params = optimizer.param_groups[0]["params"]
    for seed in seeds:
        for p in params:
            p.grad = spread(noise(p.shape, seed))
        optimizer.step()
    return [p.detach() for p in params]


def follows_one_process(device, name):
    plain, spread = spreader(device, None), spreader(device, "rows")
    whole, sharded = (step(make(name, ALIGNED, each), each, range(1, 4)) for each in (plain, spread))
    exactly = {} if name.startswith("LA") else {"rtol": 0, "atol": 0}  # norms are summed in another order
    torch.testing.assert_close(list(map(local, sharded)), [local(spread(p)) for p in whole], **exactly)


@pytest.mark.parametrize(
    "name",
    ["AdamW8bit", "AdamW32bit", "PagedAdamW8bit", "AdEMAMix8bit", "Lion8bit", "RMSprop8bit", "LAMB", "LARS8bit"],
)
def test_steps_are_those_of_one_process(ranks, name):
    ranks.run(follows_one_process, name)


def muon_follows_one_process(device):
    plain, spread = spreader(device, None), spreader(device, "rows")
    shapes = [(9, 512), (9, 512), (1, 4096), (600, 256)]
    whole, sharded = (step(make("Muon8bit", shapes, each), each, range(1, 4)) for each in (plain, spread))
    torch.testing.assert_close(list(map(local, sharded)), [local(spread(p)) for p in whole], rtol=0, atol=0)


def test_muon_orthogonalizes_whole_matrices(two_ranks):
    two_ranks.run(muon_follows_one_process)


def partial_gradient(device):
    spread = spreader(device, "rows")
    summed, expected = (make("SGD8bit", ALIGNED[:1], spread) for _ in range(2))
    (p,) = summed.param_groups[0]["params"]
    p.grad = DTensor.from_local(noise(p.shape, 1) / dist.get_world_size(), p.device_mesh, [Partial()])
    summed.step()
    assert torch.equal(local(p), local(step(expected, spread, [1])[0]))


def test_a_gradient_that_is_not_yet_summed(two_ranks):
    two_ranks.run(partial_gradient)


def moments(optimizer):
    """Every state of every parameter in float32 and whole, decoded from the live tensors."""
    found = []
    for p, state in optimizer.state.items():
        for number in [number for number in "12" if f"state{number}" in state]:
            codes = state[f"state{number}"]
            for half in range(codes.dim() - p.dim() + 1):
                values = codes.view(codes.dim() - p.dim() + 1, *local(p).shape)[half].cpu()
                if values.dtype is torch.uint8:
                    scales = torch.atleast_2d(state[f"absmax{number}"])[half].repeat_interleave(256).cpu()
                    values = state[f"qmap{number}"].cpu()[values.int()] * scales[: values.numel()].view(values.shape)
                if isinstance(p, DTensor):
                    spec = {"shape": p.shape, "stride": p.stride()}
                    values = DTensor.from_local(values, p.device_mesh, p.placements, **spec).full_tensor()
                found.append(values.numpy())
    return found


def save_state(device, name, shapes, layout, folder):
    spread = spreader(device, layout)
    optimizer = make(name, shapes, spread)
    step(optimizer, spread, range(1, 4))
    dcp.save(optimizer.state_dict(), checkpoint_id=folder)
    return moments(optimizer)


def load_state(device, name, shapes, layout, folder):
    spread = spreader(device, layout)
    optimizer = make(name, shapes, spread)
    step(optimizer, spread, [9])
    state = optimizer.state_dict()
    dcp.load(state, checkpoint_id=folder)
    optimizer.load_state_dict(state)
    assert {each["step"] for each in optimizer.state.values()} == {3}
    return moments(optimizer)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_within_one_rounding(found, expected):
    for new, old in zip(found, expected, strict=True):
        new, old = torch.from_numpy(new), torch.from_numpy(old)
        # Half the books' widest step is 0.7% of a block's scale, which a value within 255 places sets.
        nearby = torch.max_pool1d(old.abs().view(1, -1), 511, 1, 255) if old.dim() == 1 else old.abs().max()
        assert ((new - old).abs() <= 0.0075 * nearby).all()
        assert (new - old).norm() <= 0.02 * old.norm()


@pytest.mark.parametrize("name", ["AdamW8bit", "AdEMAMix8bit", "AdEMAMix32bit", "LARS8bit"])
def test_resharding(two_ranks, four_ranks, tmp_path, name):
    arguments = name, RAGGED + ALIGNED, "rows", tmp_path
    saved = two_ranks.run(save_state, *arguments)[0]
    assert_equal(two_ranks.run(load_state, *arguments)[0], saved)
    resharded, ragged = four_ranks.run(load_state, *arguments)[0], len(saved) * len(RAGGED) // len(RAGGED + ALIGNED)
    assert_within_one_rounding(resharded[:ragged], saved[:ragged])
    assert_equal(resharded[ragged:], saved[ragged:])


@pytest.mark.parametrize(
    ("layout", "narrower"),
    [("replicas-of-rows", "rows"), ("rows-and-columns", "columns"), ("rows-of-rows", "rows")],
)
def test_meshes_of_two_dimensions(two_ranks, four_ranks, tmp_path, layout, narrower):
    arguments = "AdEMAMix8bit", [(300, 24), (12, 10, 200)]
    saved = four_ranks.run(save_state, *arguments, layout, tmp_path)[0]
    assert_equal(four_ranks.run(load_state, *arguments, layout, tmp_path)[0], saved)
    assert_within_one_rounding(two_ranks.run(load_state, *arguments, narrower, tmp_path)[0], saved)


def whole_and_back(device, layout):
    plain, spread = spreader(device, None), spreader(device, layout)
    shapes = [shape for shape in RAGGED if len(shape) > 1]
    whole, sharded, again = (make("AdEMAMix8bit", shapes, each) for each in (plain, spread, plain))
    step(whole, plain, range(1, 4))
    sharded.load_state_dict(whole.state_dict())
    again.load_state_dict(sharded.state_dict())
    assert_within_one_rounding(moments(sharded), moments(whole))
    assert_within_one_rounding(moments(again), moments(sharded))


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_state_of_whole_parameters_is_sharded_and_gathered(two_ranks, layout):
    two_ranks.run(whole_and_back, layout)


def damaged_state_is_refused(device):
    spread = spreader(device, "rows")
    optimizer = make("AdamW8bit", RAGGED[:1], spread)
    step(optimizer, spread, [1])
    saved, before = optimizer.state_dict(), moments(optimizer)
    state, (live,) = saved["state"][0], optimizer.state.values()
    for change, words in [
        ({"absmax2": state["absmax2"][:, :1]}, "not the scales of a sharded parameter"),
        ({"absmax1": state["absmax1"].double()}, "not the scales of a sharded parameter"),
        ({"state1": state["state1"].float()}, "must be torch.uint8"),
        (live, r"must be torch.uint8 of shape \(301, 24\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict({**saved, "state": {0: state | change}})
    assert_equal(moments(optimizer), before)


def test_damaged_state_and_a_bare_shard_are_refused(two_ranks):
    two_ranks.run(damaged_state_is_refused)
