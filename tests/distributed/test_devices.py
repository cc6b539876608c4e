"""Layers on several devices of one process."""

import copy

import pytest
import torch

from bnb_core.optim import AdamW8bit
from distributed.training import WIDTH, Recipe, build

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def losses(model, devices):
    blocks = [copy.deepcopy(block).to(device) for block, device in zip(model, devices, strict=True)]
    optimizer = AdamW8bit([p for block in blocks for p in block.parameters() if p.requires_grad], lr=2e-3)
    curve, inputs = [], torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    for _ in range(4):
        x = inputs
        for block, device in zip(blocks, devices, strict=True):
            x = block(x.to(device))
        loss = x.float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_model_split_between_devices(other, bits):
    if other == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = build("cuda:0", Recipe(bits, dtype=torch.bfloat16))
    assert losses(model, ["cuda:0", other]) == pytest.approx(losses(model, ["cuda:0"] * 2), rel=2e-2)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("bits", [4, 8])
def test_layers_run_on_their_device_s_current_stream(bits):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    model = build(last, Recipe(bits, dtype=torch.bfloat16))
    x = torch.randn(8, WIDTH, device=last, dtype=torch.bfloat16)
    expected, late = model(x), torch.zeros_like(x)
    torch.cuda.synchronize(last)
    with torch.cuda.stream(torch.cuda.Stream(last)):
        model(late)  # a first allocation on this stream could wait for the device
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read `late` before it is filled
        late.copy_(x)
        with torch.cuda.device(0):
            y = model(late)
    torch.cuda.synchronize(last)
    assert torch.equal(y, expected)
