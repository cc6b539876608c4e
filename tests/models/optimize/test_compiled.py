"""Compiled blocks, against plain peft."""

import collections

import pytest
import torch
from peft import get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

import bnb_core
from bnb_core.models.optimize.blocks import family_of
from bnb_core.models.optimize.offload import Offloader
from models.optimize.families import (
    DECODER,
    SIZES,
    adapt,
    adapted,
    assert_same_step,
    batch,
    checkpointed,
    lora,
    loss_of,
    obstacles,
    pair,
    quantized,
    step,
)

pytestmark = pytest.mark.torch_since("2.8")


def graphs(model):
    return sum(family.graphs for family in set(map(family_of, model.modules())) if family)


def operators(model, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step(model, inputs)
    return collections.Counter(event.name.removeprefix("bnb_core::") for event in profiler.events())


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_inputs_of_checkpointed_blocks_can_be_offloaded(checkpoints, monkeypatch):
    """transformers checkpoints around a block, or in later versions inside its forward."""
    kept = []

    def call(self, run, given):
        result = run()
        saved = (result[0] if isinstance(result, tuple) else result).grad_fn.saved_tensors
        kept.append(given[0].data_ptr() in [each.data_ptr() for each in saved])
        return result

    monkeypatch.setattr(Offloader, "call", call)
    models = pair(adapted(layers=3))
    assert_same_step(*(map(checkpointed, models) if checkpoints else models))
    assert kept == [True] * 3 * checkpoints


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gpt2", "bert", "flux"])
def test_a_family_trains_as_before(family, device, compiler):
    """GPT-2 and BERT have dropout, which must drop what it did. Gemma caps its logits."""
    if family == "flux":
        pytest.importorskip("diffusers")
    plain, fast = map(checkpointed, pair(adapted(family, device, layers=1 if family == "flux" else 3), compiler))
    assert_same_step(plain, fast, batch(family, device), tolerance=1e-4 if device == "cpu" else 2e-3)
    assert obstacles(fast) == {}
    assert graphs(fast) == (2 if family == "flux" else 1)
    if family == "llama":
        # Four groups of siblings. The backward recomputes three, since it does not read what down_proj returns.
        counts = operators(fast, batch(family, device))
        assert (counts["lora_gemm_4bit"], counts["lora_gemm_4bit_transposed"]) == (3 * 7, 3 * 4)


def test_bfloat16_is_as_near_to_float32_as_peft(device, compiler):
    inputs, errors = batch("llama", device, length=64), []
    exact = step(adapted("llama", device), inputs)[1]
    for model in map(checkpointed, pair(adapted("llama", device), compiler)):
        with torch.autocast(device, torch.bfloat16):
            found = step(model, inputs)[1]
        errors.append(max((found[name] - each).norm() / each.norm() for name, each in exact.items()))
    assert obstacles(model) == {}
    assert errors[1] < 1.5 * errors[0] < 0.1


def test_changing_sizes_need_few_graphs(device, compiler):
    plain, fast = map(checkpointed, pair(adapted("llama", device), compiler))
    for length in 12, 9, 17, 30, 8, 23:
        assert_same_step(plain, fast, batch("llama", device, length=length), tolerance=2e-3)
    # On a GPU, lengths that are multiples of 8 may get a graph of their own.
    assert 2 <= graphs(fast) <= (3 if device == "cuda" else 2)
    assert obstacles(fast) == {}


@pytest.mark.gpu
def test_padded_batches_of_changing_length_avoid_cudnns_plans(gpu):
    plain, fast = map(checkpointed, pair(adapted("llama", "cuda", torch.bfloat16), "inductor"))
    for length in 64, 91, 130, 77:
        inputs = batch("llama", "cuda", length=length)
        inputs["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [40]])).long().cuda()
        assert_same_step(plain, fast, inputs, tolerance=5e-2)
    assert obstacles(fast) == {}
    assert not any("cudnn" in name for name in operators(fast, inputs))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_graphs_follow_the_adapters_and_hooks(device, compiler):
    plain, fast = map(checkpointed, pair(adapted("llama", device, layers=1, lora_dropout=0.3), compiler))
    inputs, calls = batch("llama", device), []
    assert_same_step(plain, fast, inputs, tolerance=2e-3)

    def switch(name, **options):
        for model in plain, fast:
            torch.manual_seed(2)
            model.add_adapter(name, lora(r=2, target_modules=["q_proj", "up_proj"], **options))
            model.set_adapter(name)
        assert_same_step(plain, fast, inputs, tolerance=2e-3)

    switch("other")
    assert graphs(fast) == 2

    norm = fast.get_base_model().model.layers[0].input_layernorm
    with norm.register_forward_hook(lambda *_: calls.append(1)):
        assert_same_step(plain, fast, inputs, tolerance=2e-3)
        why = obstacles(fast)["base_model.model.model.layers.0"]
        assert why == "a module in it has hooks, or runs a kernel from the hub"
    assert len(calls) == 2  # the checkpoint still runs it twice

    switch("dora", use_dora=True)
    assert any("DoRA" in why for why in obstacles(fast).values())


def test_a_cache_that_is_asked_for_is_filled():
    plain, fast = pair(adapted())
    assert_same_step(plain, fast, {**batch(), "use_cache": True})
    assert graphs(fast) == 0
    assert {*obstacles(fast).values()} == {"it was passed a DynamicCache; pass use_cache=False"}


@pytest.fixture
def no_compiler():
    """monkeypatch cannot undo a change to torch's settings."""
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("/no/such/compiler",), "force_disable_caches": True}):
        yield


def test_without_a_compiler_the_blocks_run_as_before(no_compiler):
    plain, fast = pair(adapted(layers=1, target_modules=["v_proj"]), "inductor")
    for _ in range(2):
        assert_same_step(plain, fast)
    assert "No working C++ compiler" in obstacles(fast)["base_model.model.model.layers.0"]


def test_int8_layers_are_compiled_with_pefts_adapters():
    plain, fast = map(checkpointed, pair(adapt(quantized(layers=1, bits=8))))
    assert_same_step(plain, fast)
    assert graphs(fast) == 1
    assert all("only LoRA around Linear4bit" in why for why in obstacles(fast).values())


class Block(nn.Module):
    """Of no library."""

    def __init__(self, between):
        super().__init__()
        self.a, self.b, self.between = nn.Linear(64, 64), nn.Linear(64, 64), between

    def forward(self, x):
        x = x * 2
        first = self.a(x).tanh()
        self.between(x)
        return first + self.b(x)


def own_models(between=lambda x: None, **options):
    model = bnb_core.quantize(nn.Sequential(Block(between), Block(between)), quantize_head=True, progress=False)
    return pair(get_peft_model(model, lora(target_modules=["a", "b"], **options)).train())


def rows(count):
    return {"x": torch.linspace(-1, 1, count * 64).view(count, 64).requires_grad_()}


def squares(model, inputs):
    return model(inputs["x"]).square().mean()


def test_layers_are_no_siblings_if_their_input_changes_in_between():
    plain, fast = own_models(lambda x: x[:, :9].zero_(), lora_dropout=0.0)
    for model in plain, fast:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".b.lora" in name)  # `a` must not save the input that then changes
    assert_same_step(plain, fast, rows(5), squares)
    assert graphs(fast) == 1


def test_a_block_that_cannot_be_traced_runs_as_before():
    plain, fast = own_models(lambda x: print(end="") if x.sum() > 0 else None)
    assert_same_step(plain, fast, rows(5), squares)
    assert all(why.startswith("Unsupported") for why in obstacles(fast).values())
    assert len(obstacles(fast)) == 2


def test_bad_input_raises_the_ordinary_error_and_spoils_nothing():
    plain, fast = own_models()
    with pytest.raises(ValueError, match="does not fit a weight"):
        fast(torch.ones(3, 63))
    assert_same_step(plain, fast, rows(5), squares)
    assert (graphs(fast), obstacles(fast)) == (1, {})


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_the_users_own_checkpoint_with_dropout_and_two_sizes(reentrant):
    def both(model, inputs):
        return sum(checkpoint(model, rows(count)["x"], use_reentrant=reentrant).square().mean() for count in (5, 9))

    plain, fast = own_models(lora_dropout=0.5)
    assert_same_step(plain, fast, loss_of=both)
    assert graphs(fast) > 0
    assert obstacles(fast) == {}


def test_a_graph_that_is_retained_runs_backward_again():
    def twice(model, inputs):
        loss = squares(model, inputs)
        loss.backward(retain_graph=True)
        return loss

    plain, fast = own_models()
    assert_same_step(plain, fast, rows(5), squares)
    assert_same_step(plain, fast, rows(5), twice)
    assert (graphs(fast), obstacles(fast)) == (1, {})


def test_the_user_may_compile_the_whole_model():
    plain, fast = own_models()
    fast.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(plain, fast, rows(5), squares)


def test_float16_with_a_loss_scaler(device, compiler):
    def scaled(model, inputs):
        with torch.autocast(device, torch.float16):
            return loss_of(model, inputs) * 2**12

    plain, fast = map(checkpointed, pair(adapted("llama", device, torch.float16, layers=1), compiler))
    assert_same_step(plain, fast, batch("llama", device), scaled, tolerance=1e-2)
    assert obstacles(fast) == {}

    # A factor that is too large must reach the scaler, which skips the step.
    trained = [each for each in fast.parameters() if each.requires_grad]
    optimizer, scaler = bnb_core.optim.AdamW8bit(trained), torch.amp.GradScaler(device, 2.0**30)
    before = [each.clone() for each in trained]
    scaler.scale(scaled(fast, batch("llama", device))).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**29
    assert all(map(torch.equal, before, trained))


def test_a_model_with_a_vision_tower_fills_no_cache_either():
    """Its `use_cache` is in the config of its text model."""
    text = {**DECODER, "num_hidden_layers": 1}
    vision = {**SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=2)
    plain, fast = pair(adapt(bnb_core.quantize(Gemma3ForConditionalGeneration(config), progress=False)))
    assert_same_step(plain, fast)
    assert graphs(fast) == 1
