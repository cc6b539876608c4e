"""The inputs of checkpointed blocks, in the host's memory."""

import copy

import pytest
import torch

import bnb_core
from bnb_core.models.optimize import offload
from models.optimize.families import adapted, assert_same_step, batch, checkpointed, loss_of, step

pytestmark = [pytest.mark.torch_since("2.8"), pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
LAYERS = 8


@pytest.fixture
def models(monkeypatch):
    """One that keeps its inputs on the GPU, and one that does not."""
    monkeypatch.setattr(offload, "LEAST_BYTES", 0)
    monkeypatch.setattr(offload, "LEAST_WEIGHTS_FOR_A_VALUE", 0)
    model = checkpointed(adapted("llama", "cuda", layers=LAYERS))
    return [bnb_core.optimize(copy.deepcopy(model), compiler="aot_eager", offload=each) for each in (False, True)]


def test_the_gpu_holds_less_for_the_same_gradients(models):
    inputs, held = batch("llama", "cuda", rows=512, length=64), []
    for _ in range(3):
        assert_same_step(*models, inputs)
    for model in models:
        before = torch.cuda.memory_allocated()
        loss = loss_of(model, inputs)
        held.append(torch.cuda.memory_allocated() - before)
        del loss
    # The first block's input is a leaf, and the last one's is needed first.
    assert held[0] - held[1] >= (LAYERS - 2.5) * 512 * 64 * 64 * 4
    assert "inputs waited in the host's memory" in bnb_core.explain(models[1])


def test_a_backward_may_stop_short_or_run_again(models):
    def awkward(model, inputs):
        loss = loss_of(model, inputs)
        last = [each for each in model.get_base_model().model.layers[-2].parameters() if each.requires_grad]
        loss.backward(retain_graph=True, inputs=last)
        loss.backward(retain_graph=True)
        return loss + loss_of(model, batch("llama", "cuda", rows=512, length=64))

    assert_same_step(*models, batch("llama", "cuda", rows=512, length=64), awkward)


def test_a_loss_that_is_kept_holds_no_input(models):
    inputs = batch("llama", "cuda", rows=512, length=64)
    step(models[1], inputs)
    before = torch.cuda.memory_allocated()
    loss = loss_of(models[1], inputs)
    loss.backward()
    assert torch.cuda.memory_allocated() - before < 3 * 512 * 64 * 64 * 4  # the embeddings, and their gradient


def test_without_pinned_memory_the_inputs_stay(models, monkeypatch):
    def empty(*args, pin_memory=False, real=torch.empty, **kwargs):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return real(*args, **kwargs)

    inputs = batch("llama", "cuda")
    step(models[1], inputs)
    monkeypatch.setattr(torch, "empty", empty)
    assert_same_step(*models, inputs)
    assert "no more pinned memory" in bnb_core.explain(models[1])
