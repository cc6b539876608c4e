"""Against what bitsandbytes stored and computed on a GPU."""

import io
import pickle
import types

import pytest
import torch

import bnb_core.functional as F
from bnb_core import nn


def same_bits(left, right):
    same_kind = (left.dtype, left.shape) == (right.dtype, right.shape)
    return same_kind and torch.equal(left.cpu().view(torch.uint8), right.cpu().view(torch.uint8))


def nibbles(packed, count):
    return torch.stack([packed >> 4, packed & 15], dim=-1).flatten()[:count].cpu()


def in_nonzero_blocks(x, blocksize):
    """bitsandbytes stores an all-zero block as the code for -1."""
    return torch.cat([block.any().expand(len(block)) for block in x.flatten().split(blocksize)])


@pytest.mark.parametrize("index", range(24))
def test_4bit(golden, device, index):
    case = golden["four_bit"][index]
    stored = F.QuantState.from_dict(case["state"], device)
    assert same_bits(F.dequantize_4bit(case["packed"].to(device), stored), case["dequantized"])
    saved = stored.as_dict(packed=True)
    assert list(saved) == list(case["state"])
    assert all(same_bits(saved[key], case["state"][key]) for key in saved)

    x = golden["inputs"][case["input"]].to(case["dtype"])
    packed, state = F.quantize_4bit(x.to(device), **case["options"])
    assert packed.shape == case["packed"].shape
    differs = nibbles(packed, x.numel()) != nibbles(case["packed"], x.numel())
    # Its reciprocal is approximate, which moves values that lie on a threshold.
    assert (differs & in_nonzero_blocks(x, state.blocksize)).float().mean() < 1e-3
    assert same_bits(state.code, stored.code)
    if state.nested:
        torch.testing.assert_close(state.offset, stored.offset, rtol=1e-6, atol=0)
        torch.testing.assert_close(state.state2.absmax, stored.state2.absmax, rtol=1e-5, atol=0)
        assert (state.absmax != stored.absmax).float().mean() < 0.02
    else:
        assert same_bits(state.absmax, stored.absmax)


@pytest.mark.parametrize("index", range(12))
def test_8bit(golden, device, index):
    case = golden["eight_bit"][index]
    stored = F.QuantState(case["absmax"], code=case["code"], blocksize=case["blocksize"], dtype=case["dtype"])
    stored.to(device)
    assert same_bits(F.dequantize_blockwise(case["codes"].to(device), stored), case["dequantized"])

    x = golden["inputs"][case["input"]].to(device, case["dtype"])
    codes, state = F.quantize_blockwise(x, blocksize=case["blocksize"])
    assert state == stored
    assert (codes.cpu() != case["codes"]).float().mean() < 1e-3


def assert_output(layer, golden, case, device):
    y = layer(golden["inputs"]["x"].to(device, torch.float16))
    torch.testing.assert_close(y.cpu(), case["output"], rtol=2e-3, atol=1e-2)


@pytest.mark.parametrize("index", range(3))
def test_saved_layers(golden, device, index):
    case = golden["layers"][index]
    layer = nn.Linear4bit(192, 24, **case["options"]).to(device)
    layer.load_state_dict(case["state_dict"])
    saved = layer.state_dict()
    assert list(saved) == list(case["state_dict"])
    assert all(same_bits(saved[key], case["state_dict"][key]) for key in saved)
    assert_output(layer, golden, case, device)


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        ours = {"bitsandbytes.nn.modules": nn, "bitsandbytes.functional": F}.get(module)
        return getattr(ours, name) if ours else super().find_class(module, name)


@pytest.mark.parametrize("index", range(3))
def test_pickled_layers(golden, device, index):
    case = golden["layers"][index]
    renaming = types.SimpleNamespace(__name__="renaming", Unpickler=Unpickler)
    stream = io.BytesIO(case["pickled"].numpy().tobytes())
    layer = torch.load(stream, map_location="cpu", pickle_module=renaming, weights_only=False)
    assert type(layer.weight) is nn.Params4bit
    assert_output(layer.to(device).half(), golden, case, device)
