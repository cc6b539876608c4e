"""Lightning's `BitsandbytesPrecision`, which subclasses both layers and quantizes in a load hook."""

import pytest
import torch
from torch import nn

from clients import models, sides

# The error that quantizing leaves in the output, at most, and the bits of a stored weight if it is packed.
MODES = {
    "nf4": (0.2, 4), "nf4-dq": (0.2, 4), "fp4": (0.25, 4), "fp4-dq": (0.25, 4),
    "int8": (0.03, 8), "int8-training": (0.03, None),
}  # fmt: skip


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 128))


def passes(model, x):
    """The output, and the gradients of the input and of the first weight."""
    x = x.clone().requires_grad_()
    (y := model(x)).float().square().sum().backward()
    return y.detach(), x.grad, next(model.parameters()).grad


def run(mode, route, device):
    """A network is converted; or converted and then given other weights; or built quantized and then loaded."""
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import BitsandbytesPrecision
    from lightning_fabric.plugins.environments import LightningEnvironment

    precision, checkpoint = BitsandbytesPrecision(mode, torch.float16), network(1).state_dict()
    x = torch.randn(8, 256)
    if device == "cpu":
        # Fabric takes the plugin only with a GPU.
        model = precision.convert_module(network(1).half()).to(device)
    else:
        fabric = Fabric(accelerator=device, devices=1, plugins=[precision, LightningEnvironment()])
        if route == "built":
            with fabric.init_module():
                model = network(0)
            model.load_state_dict(checkpoint)
        else:
            model = network(1 if route == "converted" else 0)
        model = fabric.setup(model)
        if route == "reloaded":
            model.load_state_dict(checkpoint)
    found = passes(model, x.to(device, torch.float16))
    return found, passes(network(1), x), 8 * next(model.parameters()).nbytes / (256 * 512)


def every_mode(device):
    # The plugin's load hook quantizes only on a GPU.
    routes = ["converted"] if device == "cpu" else ["converted", "reloaded", "built"]
    return {mode: {route: sides.attempt(run, mode, route, device) for route in routes} for mode in MODES}


@pytest.mark.parametrize("mode", MODES)
def test_mode(both, device, mode):
    ours, theirs = (side[mode] for side in both(every_mode, device))
    most, bits = MODES[mode]
    for route in ours:
        found, exact, width = sides.succeeded(ours[route])
        upstreams, _, their_width = sides.succeeded(theirs[route])
        assert width == (bits or their_width), route
        assert models.error(found[0], exact[0]) < most, route
        assert models.error(found[1], exact[1]) < 2 * most, route
        if mode == "int8-training":
            assert models.error(found[2], exact[2]) < 2 * most, route
        assert models.error(found[0], upstreams[0]) < (0.005 if bits == 4 else 0.03), route
