"""Steps captured in CUDA graphs."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from optim.runs import SHAPES, assert_same, contents, make, members, noise, offload, parameters, set_gradients, train

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def capture(optimizer):
    """A function that replays a step with the gradients that `train` would set."""
    graph, grads = torch.cuda.CUDAGraph(), [p.grad for p in members(optimizer)]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            optimizer.step()
        finally:
            graph.capture_end()

    def replay(step):
        for i, grad in enumerate(grads):
            grad.copy_(noise(grad.shape, 1000 * step + i))
        graph.replay()

    return replay


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdEMAMix8bit", "LAMB32bit", "SGD8bit", "Muon8bit"])
def test_replays_equal_eager_steps(name):
    def start(lr):
        params = parameters("cuda", torch.bfloat16, [SHAPES[0], (7, 1), (100, 1000)])
        train(optimizer := make(name, params, lr=lr, stochastic_rounding=True), [0])
        return optimizer

    graphed, eager = start(torch.tensor(0.01, device="cuda")), start(0.01)
    replay = capture(graphed)
    for step in range(1, 7):
        graphed.param_groups[0]["lr"].fill_(0.01 / step)
        eager.param_groups[0]["lr"] = 0.01 / step
        train(eager, [step])
        if step == 3:
            train(graphed, [step])
            replay = capture(graphed)
        else:
            replay(step)
    assert_same(contents(graphed), contents(eager))
    assert graphed.state_dict()["state"][0]["step"] == 7

    duplicate = copy.deepcopy(graphed)
    graphed.load_state_dict(graphed.state_dict())
    capture(graphed)(7)
    train(duplicate, [7])
    assert_same(contents(graphed), contents(duplicate))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_first_step_cannot_be_captured():
    optimizer = make("AdamW8bit", params := parameters("cuda"))
    set_gradients(params, 0)
    with pytest.raises(RuntimeError, match="call step"):
        capture(optimizer)
    assert not optimizer.state_dict()["state"].get(0)


def add_group(optimizer):
    optimizer.add_param_group({"params": parameters("cuda")})


def add_member(optimizer):
    optimizer.param_groups[0]["params"].insert(1, parameters("cuda")[0])


def clear_state(optimizer):
    del optimizer.state[members(optimizer)[0]]


@pytest.mark.parametrize("change", [add_group, add_member, clear_state, offload])
def test_steps_go_on_after_a_capture_and_a_change(change):
    graphed, eager = (make("LAMB8bit", parameters("cuda")) for _ in range(2))
    train(graphed, [0])
    capture(graphed)(1)
    train(eager, [0, 1])
    for optimizer in (graphed, eager):
        change(optimizer)
        train(optimizer, [2])
    capture(graphed)(3)
    train(graphed, [4])
    train(eager, [3, 4])
    assert_same(contents(graphed), contents(eager))


def test_the_same_with_the_drivers_allocator():
    script = "from optim.test_graphs import *; test_steps_go_on_after_a_capture_and_a_change(add_group)"
    script += "; assert torch.cuda.get_allocator_backend() == 'cudaMallocAsync'"
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=environment, check=True)
