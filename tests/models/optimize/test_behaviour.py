"""What must keep working after `optimize`. Nothing is compiled here."""

import copy
import inspect
import io

import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import Gemma3nForCausalLM, Gemma3nTextConfig, T5Config, T5ForConditionalGeneration

import bnb_core
from bnb_core._torch.versions import COMPILES_LAYERS
from models.optimize.families import (
    DECODER,
    adapt,
    adapted,
    assert_same_step,
    batch,
    checkpointed,
    lora,
    obstacles,
    pair,
    quantized,
)

LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


def is_fused(model, dtype=torch.float32):
    y = model.get_submodule(LAYER)(torch.ones(1, 64, dtype=dtype))
    return "_Adapted" in y.grad_fn.name()


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        pytest.param({}, None, id="plain"),
        pytest.param({"lora_dropout": 0.3}, None, id="dropout"),
        pytest.param({"use_rslora": True, "rank_pattern": {"v_proj": 2}}, None, id="ranks"),
        pytest.param({"modules_to_save": ["lm_head", "embed_tokens"]}, None, id="trained-head"),
        pytest.param({"use_dora": True}, "DoRA", id="dora"),
        pytest.param({"lora_bias": True}, "a bias", id="bias"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_kinds_of_lora(options, obstacle):
    plain, fast = pair(adapted(**options), None)
    assert_same_step(plain, fast)
    assert is_fused(fast) == (obstacle is None)
    assert obstacle is None or obstacle in obstacles(fast)[LAYER]


class _Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        # transformers 4 makes its own mask in a way that cannot be exported.
        mask = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=tokens.device).tril()
        return self.model(tokens, attention_mask=mask, use_cache=False).logits


@pytest.mark.skipif(not COMPILES_LAYERS, reason="needs torch 2.8")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_has_its_gradients(device, strict):
    plain, fast = map(_Logits, pair(adapted(device=device), None))
    inputs = batch(device=device)
    exported = torch.export.export(fast, (inputs["input_ids"],), strict=strict).module()
    assert_same_step(plain, exported, inputs, lambda model, inputs: model(inputs["input_ids"]).square().mean())


def test_another_type_of_adapter_runs_as_before():
    plain, fast = pair(get_peft_model(quantized(), IA3Config(task_type="CAUSAL_LM")), None)
    assert_same_step(plain, fast)
    assert "not fused: it is a ia3.Linear" in bnb_core.explain(fast)


def test_a_model_without_adapters_trains_its_norms():
    assert_same_step(*pair(quantized().train(), None))


def test_trained_biases():
    assert_same_step(*pair(adapted("gpt2", bias="all"), None), batch("gpt2"))


def test_adapters_may_come_after_the_call():
    plain, fast = map(adapt, pair(quantized(), None))
    assert_same_step(plain, fast)
    assert is_fused(fast)


def test_several_adapters_together_and_in_turn():
    model = adapted()
    model.add_adapter("other", lora(r=2, target_modules=["q_proj", "down_proj"], lora_dropout=0.2))
    plain, fast = pair(model, None)
    for active in ["default", "other"], ["other"], ["default"]:
        for each in plain, fast:
            each.base_model.set_adapter(active)
        assert_same_step(plain, fast)
        assert is_fused(fast)
    inputs = {"input_ids": batch()["input_ids"], "adapter_names": ["other", "__base__"]}
    torch.testing.assert_close(fast.eval()(**inputs).logits, plain.eval()(**inputs).logits)


@pytest.mark.filterwarnings("ignore:.*erge")
def test_disabling_and_merging():
    def logits(model):
        results = [model(**batch()).logits]
        with model.disable_adapter():
            results.append(model(**batch()).logits)
        model.merge_adapter()
        results.append(model(**batch()).logits)
        model.unmerge_adapter()
        return [*results, model(**batch()).logits, model.merge_and_unload()(**batch()).logits]

    model = quantized()
    model.is_loaded_in_4bit = True  # as transformers sets it, for peft's layer that can merge
    plain, fast = map(logits, pair(adapt(model), None))
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(plain[0], plain[1], atol=1e-3)


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"])
def test_hooks_inside_a_layer_still_run(part):
    plain, fast = pair(adapted(), None)
    for model in plain, fast:
        model.get_submodule(f"{LAYER}.{part}").register_forward_hook(lambda module, args, output: output * 2)
    assert_same_step(plain, fast)
    assert "hooks" in obstacles(fast)[LAYER]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_only_the_blocks_inputs(reentrant):
    def saved(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: shapes.append(each.shape) or each, lambda each: each
        ):
            model(**batch())
        return sum(128 in shape for shape in shapes)

    plain, fast = pair(adapted(lora_dropout=0.2), None)
    assert saved(fast)
    for model in plain, fast:
        checkpointed(model, use_reentrant=reentrant)
    assert_same_step(plain, fast)
    assert not saved(fast)


def test_accumulation_divides_by_the_count_that_it_is_given():
    def halves(model, inputs):
        first, second = ({name: each[row : row + 1] for name, each in inputs.items()} for row in (0, 1))
        model(**first, num_items_in_batch=torch.tensor(17)).loss.backward()
        return model(**second, num_items_in_batch=17).loss

    assert_same_step(*pair(adapted(), None), loss_of=halves)


def test_logits_are_computed_only_for_a_caller_who_reads_them():
    def with_penalty(model, inputs):
        output = model(**inputs)
        return output.loss + output.logits.square().mean()

    plain, fast = pair(adapted("gemma3"), None)
    assert fast(**batch()).logits.float()._values_now is None  # accelerate casts every output
    assert type(fast(batch()["input_ids"]).logits) is torch.Tensor
    assert_same_step(plain, fast, loss_of=with_penalty)


def test_a_model_with_a_loss_of_its_own_keeps_it():
    config = T5Config(vocab_size=200, d_model=64, d_ff=64, d_kv=16, num_layers=1, num_heads=4, decoder_start_token_id=0)
    model = bnb_core.quantize(T5ForConditionalGeneration(config), progress=False)
    plain, fast = pair(get_peft_model(model, lora()), None)
    assert_same_step(plain, fast)
    assert "base_model.model.lm_head" in obstacles(fast)


def test_float32_activations_with_bfloat16_products():
    model = prepare_model_for_kbit_training(quantized(dtype=torch.bfloat16, compute_dtype=torch.bfloat16), False)
    assert_same_step(*pair(adapt(model), None), tolerance=5e-2)


def test_float16_without_autocast_keeps_float32_adapters():
    fast = bnb_core.optimize(adapted(dtype=torch.float16), compiler=None)
    assert not is_fused(fast, torch.float16)
    with torch.autocast("cpu", torch.float16):
        assert is_fused(fast, torch.float16)


def test_calls_without_gradients_are_untouched(device):
    plain, fast = pair(adapted("llama", device, torch.bfloat16).eval(), "inductor")
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    del fast.get_base_model().generate
    before, after = (each.generate(input_ids=batch(device=device)["input_ids"], **options) for each in (plain, fast))
    assert all(map(torch.equal, before.logits, after.logits))
    assert "compiled, in" not in bnb_core.explain(fast)


def test_keys_signature_and_saved_adapters_are_the_same(tmp_path):
    plain, fast = pair(adapted(), None)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert inspect.signature(fast.get_base_model().forward) == inspect.signature(plain.get_base_model().forward)
    fast.save_pretrained(tmp_path)
    assert_same_step(plain, PeftModel.from_pretrained(quantized(), tmp_path, is_trainable=True))


def test_a_copy_has_its_own_weights_and_a_pickle_can_be_optimized_again():
    plain, fast = map(checkpointed, pair(adapted(), None))
    assert_same_step(plain, fast)
    twin = copy.deepcopy(fast)
    with torch.no_grad():
        fast.get_submodule(LAYER).lora_B.default.weight.zero_()
    assert_same_step(plain, twin)
    assert is_fused(twin)

    torch.save(bnb_core.optimize(adapted(), compiler=None), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_step(plain, loaded)
    assert is_fused(bnb_core.optimize(loaded, compiler=None))
    assert "base_model.model.lm_head" not in obstacles(loaded)


def test_a_second_call_changes_nothing():
    def state(model):
        return [(vars(each).get("forward"), vars(each).get("_loss_function")) for each in model.modules()]

    model = bnb_core.optimize(adapted())
    before = state(model)
    assert bnb_core.optimize(model) is model
    assert state(model) == before


def test_other_instances_are_left_alone():
    plain, _ = pair(adapted(), None)
    assert not is_fused(plain)
    assert bnb_core.explain(plain).obstacles == {}


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: torch.nn.Linear(4, 4), {}, ValueError, "has no quantized layer; call bnb_core.quantize"),
        (lambda: "gpt2", {}, TypeError, "takes a model, but it was given a str"),
        (quantized, {"compiler": "gcc"}, ValueError, "compiler must be None or a backend"),
    ],
)
def test_refusals(make, options, error, message):
    with pytest.raises(error, match=message):
        bnb_core.optimize(make(), **options)


def test_a_later_patch_of_the_classes_forward_is_heeded(monkeypatch):
    plain, fast = pair(adapted(), None)
    kind = type(plain.get_base_model())
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda model, **inputs: original(model, **inputs, num_items_in_batch=3))
    assert_same_step(plain, fast)


def test_logits_may_be_read_after_the_model_has_been_cast():
    plain, fast = pair(adapted(), None)
    logits = fast(**batch()).logits
    fast.to(torch.bfloat16)
    torch.testing.assert_close(logits + 0, plain(**batch()).logits)


def test_layers_that_share_keys_and_values_keep_their_cache():
    config = Gemma3nTextConfig(
        **DECODER, num_hidden_layers=4, num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2,
        activation_sparsity_pattern=[0.0] * 4, vocab_size_per_layer_input=200, hidden_size_per_layer_input=64,
    )  # fmt: skip
    model = bnb_core.quantize(Gemma3nForCausalLM(config), progress=False)
    plain, fast = pair(adapt(model, target_modules=["q_proj", "v_proj"]).eval(), None)
    assert_same_step(plain, fast)
    assert fast(**batch()).keys() == plain(**batch()).keys()
    assert_same_step(plain.train(), fast.train())  # which also clips the weights of AltUp's layers in place
