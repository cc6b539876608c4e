import copy
import io
import pickle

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


@pytest.mark.torch_since("2.6")
def test_weights_and_states_open_with_weights_only():
    """The user allows our classes. Files from the core alone, or from an earlier release, name them by its modules."""
    build = (
        "import bnb_core as b, torch; torch.manual_seed(0); w = torch.randn(8, 64)\n"
        "things = b.nn.Params4bit(w).to('cpu'), b.nn.Int8Params(w, False).to('cpu')\n"
    )
    scope, ours = {}, io.BytesIO()
    exec(build, scope)
    torch.save(scope["things"], ours)
    alone = run("-c", build + "import io; torch.save(things, file := io.BytesIO()); print(file.getvalue().hex())")
    for data in ours.getvalue(), bytes.fromhex(alone):
        assert b"bitsandbytes" not in data
        with pytest.raises(pickle.UnpicklingError):
            torch.load(io.BytesIO(data), weights_only=True)
        with torch.serialization.safe_globals([bnb.nn.Params4bit, bnb.nn.Int8Params, bnb.functional.QuantState]):
            four, eight = torch.load(io.BytesIO(data), weights_only=True)
        assert (type(four), type(eight)) == (bnb.nn.Params4bit, bnb.nn.Int8Params)
        assert four.quant_state == scope["things"][0].quant_state
        assert torch.equal(eight.SCB, scope["things"][1].SCB)
