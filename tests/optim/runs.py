"""Small training runs."""

import io

import torch

from bnb_core import optim

# Muon takes only matrices, and has tests of its own.
_LEFT_OUT = ("Optimizer1State", "Optimizer2State", "Optimizer8bit", "Muon", "Muon8bit", "Muon32bit")
CLASSES = [
    name
    for name, value in vars(optim).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and name not in _LEFT_OUT
]
FAMILIES = ["Adam", "AdEMAMix", "LAMB", "SGD", "LARS", "RMSprop", "Adagrad", "Lion"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# One with 8-bit state and a short last block, and one too small for it.
SHAPES = [(33, 129), (7,)]


def make(name, params, **options):
    usual = {"lr": 1e-2, "weight_decay": 0.1}
    if "SGD" in name or "LARS" in name:
        usual["momentum"] = 0.9
    if "AdEMAMix" in name:
        usual |= {"t_alpha": 4, "t_beta3": 4}
    return getattr(optim, name)(params, **usual | options)


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter((0.1 * noise(shape, -i)).to(device, dtype)) for i, shape in enumerate(shapes, 1)]


def members(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_gradients(params, step):
    for i, p in enumerate(params):
        p.grad = noise(p.shape, 1000 * step + i).to(p)


def train(optimizer, steps):
    """Take these numbered steps, each with its own gradients, and return the parameters."""
    for step in steps:
        set_gradients(members(optimizer), step)
        optimizer.step()
    return members(optimizer)


def offload(optimizer):
    """Replace each state tensor by a copy that has been to the host."""
    for state in optimizer.state.values():
        state.update({k: t.to("cpu", copy=True).to(t.device) for k, t in state.items() if torch.is_tensor(t)})


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def share_of_move(found, expected, start):
    """How far `found` is from `expected`, as a share of the distance from `start`."""
    return float((flat(found) - flat(expected)).norm() / (flat(expected) - flat(start)).norm())


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **{"map_location": "cpu", "weights_only": True} | options)


def contents(optimizer):
    """A copy of the parameters and the saved state."""
    return through_a_file([[p.detach() for p in members(optimizer)], optimizer.state_dict()["state"]])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
