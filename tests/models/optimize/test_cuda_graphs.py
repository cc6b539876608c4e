"""Blocks that are replayed as CUDA graphs, against plain peft."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import bnb_core
from bnb_core.models.optimize.blocks import family_of
from bnb_core.models.optimize.cuda_graphs import PATIENCE
from models.optimize.families import (
    adapt,
    adapted,
    assert_same_step,
    batch,
    checkpointed,
    loss_of,
    obstacles,
    pair,
    step,
)

pytestmark = [pytest.mark.torch_since("2.8"), pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
LAYERS, TOLERANCE = 3, 5e-2


def models(**options):
    return pair(adapted("llama", "cuda", torch.bfloat16, LAYERS, **options), "inductor")


def replayed(model):
    return sum(family.replays.count for family in set(map(family_of, model.modules())) if family)


def fresh(length=32):
    tokens = torch.randint(3, 200, (2, length), generator=torch.Generator().manual_seed(next(_seeds))).cuda()
    return {"input_ids": tokens, "labels": tokens}


_seeds = iter(range(10**6))


def test_replays_follow_new_inputs_and_weights_and_overwrite_nothing():
    plain, fast = map(checkpointed, models())
    first = fresh()
    for _ in range(PATIENCE + 1):
        assert_same_step(plain, fast, fresh(), tolerance=TOLERANCE)
    assert replayed(fast) == 2 * LAYERS, bnb_core.explain(fast)
    assert "replayed as CUDA graphs" in bnb_core.explain(fast)

    held = step(fast, first)
    copies = copy.deepcopy(held)
    step(fast, fresh())
    torch.testing.assert_close(held, copies, rtol=0, atol=0)

    def accumulated(model, inputs):
        """One backward is finished, and two forwards wait for theirs."""
        loss_of(model, first).backward()
        return loss_of(model, inputs) - 0.3 * loss_of(model, first)

    assert_same_step(plain, fast, fresh(), accumulated, TOLERANCE)

    for model in plain, fast:
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.mul_(3)
            elif "lora_A" in name:
                parameter.data = parameter.data.flip(1)  # at another address
    before = replayed(fast)
    for _ in range(PATIENCE + 1):
        assert_same_step(plain, fast, fresh(), tolerance=TOLERANCE)
    assert replayed(fast) > before

    before = replayed(fast)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        assert_same_step(plain, fast, fresh(), tolerance=TOLERANCE)
    assert replayed(fast) == before


def test_a_run_follows_pefts_losses():
    def losses(model):
        optimizer = bnb_core.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad], 2e-3)
        for start in range(100):
            tokens = (torch.arange(64, device="cuda").view(2, 32) + 7 * start) % 50 + 3
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    plain, fast = map(checkpointed, models())
    wanted, found = list(losses(plain)), list(losses(fast))
    assert found == pytest.approx(wanted, rel=0.01)
    assert wanted[-1] < 0.9 * wanted[0]
    assert replayed(fast) == (100 - PATIENCE) * 2 * LAYERS


def test_blocks_from_the_compilers_cache_are_replayed_too():
    for _ in range(2):
        fast = checkpointed(models()[1])
        for _ in range(PATIENCE + 1):
            step(fast, fresh())
        assert replayed(fast) == 2 * LAYERS


def test_only_sizes_that_last_are_replayed():
    plain, fast = map(checkpointed, models())
    for length in 20, 31, 20, 31, 20, 31, 20:
        assert_same_step(plain, fast, fresh(length), tolerance=TOLERANCE)
    assert not replayed(fast)
    for length in 40, 24, 40:
        for _ in range(PATIENCE + 1):
            before = replayed(fast)
            assert_same_step(plain, fast, fresh(length), tolerance=TOLERANCE)
        assert replayed(fast) == before + 2 * LAYERS, bnb_core.explain(fast)
        torch.cuda.empty_cache()


def test_without_checkpoints_and_with_padding():
    plain, fast = models()
    for length in range(20, 22 + PATIENCE):
        inputs = fresh()
        inputs["attention_mask"] = (torch.arange(32, device="cuda") < torch.tensor([[32], [length]]).cuda()).long()
        assert_same_step(plain, fast, inputs, tolerance=TOLERANCE)
    assert obstacles(fast) == {}


def test_a_wide_model_with_all_that_long_steps_use():
    """The kernels for many rows, and inputs that wait in the host's memory between two CUDA graphs."""
    config = LlamaConfig(
        vocab_size=200, hidden_size=2048, intermediate_size=8192, num_attention_heads=16, num_key_value_heads=4,
        num_hidden_layers=4,
    )  # fmt: skip
    with torch.device("cuda"):
        model = bnb_core.quantize(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), progress=False)
    plain, fast = map(checkpointed, pair(adapt(model, r=16), "inductor"))
    for _ in range(PATIENCE + 3):
        assert_same_step(plain, fast, fresh(1024), tolerance=TOLERANCE)
    assert replayed(fast) == 3 * 2 * 4
    assert "inputs waited in the host's memory" in bnb_core.explain(fast)


def test_dropout_is_not_replayed():
    plain, fast = map(checkpointed, pair(adapted("llama", "cuda", layers=1, lora_dropout=0.3), "inductor"))
    for _ in range(PATIENCE + 1):
        assert_same_step(plain, fast, batch("llama", "cuda"), tolerance=2e-3)
    assert not replayed(fast)
    assert "no CUDA graph, since" in bnb_core.explain(fast)
