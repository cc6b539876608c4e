"""Lightning's `BitsandbytesPrecision`, which subclasses both layers and quantizes in a load hook."""

import pytest
import torch
from torch import nn

from clients import models

# The error that quantizing leaves in the output, at most, and the bits of a stored weight.
MODES = {
    "nf4": (0.2, 4), "nf4-dq": (0.2, 4), "fp4": (0.25, 4), "fp4-dq": (0.25, 4),
    "int8": (0.03, 8), "int8-training": (0.03, 16),
}  # fmt: skip


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 128))


def every_mode(device):
    """The outputs of a network that was converted, that then loaded other weights, and that was built in place."""
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import BitsandbytesPrecision

    x, checkpoint = torch.randn(8, 256), network(1).state_dict()
    results = {}
    for mode in MODES:
        precision = BitsandbytesPrecision(mode, torch.float16)
        if device == "cpu":
            # Fabric takes the plugin only with a GPU, and the plugin's load hook quantizes only there.
            model = precision.convert_module(network(0).half()).to(device)
            routes = {"converted": (model(x.half()), network(0)(x))}
        else:
            fabric = Fabric(accelerator=device, devices=1, plugins=precision)
            model = fabric.setup(network(0))
            routes = {"converted": (model(x.to(device)), network(0)(x))}
            model.load_state_dict(checkpoint)
            routes["reloaded"] = model(x.to(device)), network(1)(x)
            with fabric.init_module():
                model = network(0)
            model.load_state_dict(checkpoint)
            model = fabric.setup(model)
            routes["built"] = model(x.to(device)), network(1)(x)
        weight, bias = list(model.parameters())[:2]
        next(iter(reversed(routes.values())))[0].float().square().sum().backward()
        gradient = (weight if mode == "int8-training" else bias).grad
        results[mode] = {"routes": routes, "bits": 8 * weight.nbytes / (256 * 512), "gradient": gradient}
    return results


@pytest.mark.parametrize("mode", MODES)
def test_mode(both, device, mode):
    ours, theirs = (side[mode] for side in both(every_mode, device))
    most, bits = MODES[mode]
    assert ours["bits"] == bits
    for route, (y, exact) in ours["routes"].items():
        assert models.error(y, exact) < most, route
        assert models.error(y, theirs["routes"][route][0]) < (0.005 if bits == 4 else 0.03), route

    dense = network(0 if device == "cpu" else 1)
    torch.manual_seed(0)
    dense(torch.randn(8, 256)).square().sum().backward()
    assert (
        models.error(ours["gradient"], (dense[0].weight if mode == "int8-training" else dense[0].bias).grad) < 2 * most
    )
