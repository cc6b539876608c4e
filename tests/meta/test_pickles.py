import copy
import io

import pytest
import torch

import bitsandbytes as bnb
from integration.upstream import run


@pytest.mark.parametrize("index", range(5))
def test_upstreams_pickled_layers(golden, device, index):
    case = golden["layers"][index]
    layer = torch.load(io.BytesIO(case["pickled"].numpy().tobytes()), map_location=device, weights_only=False)
    assert type(layer) is getattr(bnb.nn, case["class"])
    y = layer(golden["inputs"]["x"].to(device, torch.float16))
    torch.testing.assert_close(y.cpu(), case["output"], rtol=2e-3, atol=1e-2)
    layer.load_state_dict(case["state_dict"])


def trained():
    model = torch.nn.Sequential(
        bnb.nn.EmbeddingNF4(8, 64), bnb.nn.LinearNF4(64, 64), bnb.nn.Linear8bitLt(64, 64), torch.nn.Linear(64, 64)
    ).to("cpu")
    optimizer = bnb.optim.AdamW8bit(model[2:].parameters())
    model(torch.arange(8)).square().sum().backward()
    optimizer.step()
    return model, optimizer


STEP = """
import sys, torch
{prepare}
model, optimizer = torch.load(sys.argv[1], weights_only=False)
optimizer.zero_grad()
model(torch.arange(8)).square().sum().backward()
optimizer.step()
torch.save(model(torch.arange(8)), sys.argv[2])
"""


@pytest.mark.parametrize("prepare", ["import bitsandbytes", "sys.modules['bitsandbytes'] = None"])
def test_our_pickles_open_with_or_without_the_meta_package(tmp_path, prepare):
    model, optimizer = trained()
    torch.save((model, optimizer), tmp_path / "in.pt")
    run("-c", STEP.format(prepare=prepare), tmp_path / "in.pt", tmp_path / "out.pt")
    optimizer.zero_grad()
    model(torch.arange(8)).square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), model(torch.arange(8)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_optimizers_still_copy(duplicate):
    _, optimizer = trained()
    copied = duplicate(optimizer)
    assert type(copied) is bnb.optim.AdamW8bit
    torch.testing.assert_close(copied.state_dict()["state"], optimizer.state_dict()["state"])
