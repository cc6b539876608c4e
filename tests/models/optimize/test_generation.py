"""`generate` gives what it gave before `optimize`, and takes the fast path where it should."""

import copy
import pickle
import threading

import pytest
import torch
import transformers

import bnb_core
from bnb_core.models.optimize import adapters, generation
from bnb_core.models.optimize.generation import blocks, replay, session
from models.optimize.families import DECODER, VOCABULARY, adapt, batch, lora, quantized, step
from models.optimize.rerun import on_the_cpu_too

pytestmark = pytest.mark.torch_since("2.8")
NEW = 6
# The same tokens, however the logits are rounded.
FORCED = {"prefix_allowed_tokens_fn": lambda row, tokens: [(7 * len(tokens) + row) % VOCABULARY]}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _on_the_cpu_too():
    with on_the_cpu_too():
        yield


def optimized(plain, compiler="eager"):
    return plain.eval(), bnb_core.optimize(copy.deepcopy(plain), compiler=compiler)


@pytest.fixture(scope="module")
def _llama(device):
    return optimized(quantized(device=device, layers=3))


@pytest.fixture
def llama(_llama):
    """Copies share their compiled graphs."""
    return copy.deepcopy(_llama)


def decoder(model):
    return generation.decoder_of(model.get_base_model() if hasattr(model, "get_base_model") else model)


def prompt(model, rows=2, length=9):
    tokens = batch(rows=rows, length=length, device=model.device)["input_ids"]
    mask = torch.ones_like(tokens)
    mask[1:, :3] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def generate(model, **options):
    torch.manual_seed(1)
    inputs = {} if "input_ids" in options or "inputs_embeds" in options else prompt(model)
    usual = {"max_new_tokens": NEW, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return model.generate(**inputs | usual | options, return_dict_in_generate=True, output_logits=True)


def cache_of(output):
    return output.get("cache") or output.get("past_key_values")


def assert_same(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=2e-5)
    if cache_of(expected):
        assert type(cache_of(found)) is type(cache_of(expected))
        assert cache_of(found).get_seq_length() == cache_of(expected).get_seq_length()
        for ours, theirs in zip(cache_of(found).layers, cache_of(expected).layers, strict=True):
            torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=0, atol=2e-5)


def assert_fast(models, make=dict, **options):
    """`make` gives each model options of its own."""
    expected, found = (generate(model, **options, **make()) for model in models)
    assert_same(found, expected)
    assert decoder(models[1]).obstacle is None
    assert decoder(models[1]).tokens == len(found.logits) - 1 > 0
    return found


def test_one_graph_serves_all_blocks_lengths_and_batches(llama, monkeypatch):
    monkeypatch.setattr(session, "MOST_ROOM", 4)
    fast = decoder(llama[1])
    for rows in 1, 2:
        assert_fast(llama, **prompt(llama[0], rows))
    graphs = fast.blocks.graphs
    assert graphs <= 2
    for rows, length in (1, 1), (3, 5), (1, 14), (5, 20):
        assert_fast(llama, **prompt(llama[0], rows, length), max_new_tokens=12)
        assert fast.recordings >= 2
    assert fast.blocks.graphs == graphs


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 3, "eos_token_id": 5},
        {"max_new_tokens": None, "max_length": 14},
        {"max_new_tokens": 2},
        {"prefix_allowed_tokens_fn": lambda row, tokens: [3 + row, 20 + len(tokens)]},
        {"attention_mask": None},
        {"disable_compile": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(llama, options):
    assert_fast(llama, **options)


def test_a_prompt_in_chunks_whose_last_is_one_token(llama):
    assert_same(*(generate(model, prefill_chunk_size=4) for model in llama))
    assert decoder(llama[1]).tokens == NEW


def test_guidance_calls_the_model_with_another_cache(llama):
    assert_fast(llama, **prompt(llama[0], 1), guidance_scale=1.5)


def test_a_prompt_of_embeddings(llama):
    with torch.inference_mode():
        assert_fast(llama, inputs_embeds=torch.randn(2, 5, 64, device=llama[0].device))


class Recorder(list):
    """A streamer, and a stopping criterion that stops at a length."""

    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")

    def __call__(self, tokens, scores):
        self.append(tokens.tolist())
        return torch.full((len(tokens),), tokens.shape[1] >= 13, device=tokens.device)


def test_sequences_end_and_callbacks_hear_the_same(llama):
    ends = generate(llama[0]).sequences[[0, 1], [10, 12]].tolist()
    assert len(assert_fast(llama, eos_token_id=ends).logits) < NEW
    heard = []

    def make():
        heard.append(Recorder())
        return {"streamer": heard[-1], "stopping_criteria": transformers.StoppingCriteriaList([heard[-1]])}

    assert len(assert_fast(llama, make).logits) == 4
    assert heard[0] == heard[1]


def test_a_wrong_guess_of_the_next_token_is_noticed(llama):
    def rewrite(tokens, scores):
        tokens[:, -1] = 7
        return scores

    def rewrite_late(model):
        original = model.prepare_inputs_for_generation

        def prepare(tokens, attention_mask=None, inputs_embeds=None, **kwargs):
            return original(rewrite(tokens, tokens), attention_mask=attention_mask, **kwargs)

        model.prepare_inputs_for_generation = prepare

    for model in llama:
        rewrite_late(model)
    assert_fast(llama)


def test_a_chat_goes_on_from_a_cache_that_later_calls_leave_alone(llama):
    firsts = [generate(model) for model in llama]
    assert_fast(llama, **prompt(llama[0], 2, 7))
    assert_same(firsts[1], firsts[0])
    tokens = torch.cat([firsts[0].sequences, prompt(llama[0], 2, 4)["input_ids"]], 1)
    mask = torch.ones_like(tokens)
    mask[1, :3] = 0
    caches = iter(map(cache_of, firsts))
    assert_fast(llama, lambda: {"past_key_values": next(caches)}, input_ids=tokens, attention_mask=mask)


def test_adapters_are_switched_trained_and_merged_between_calls(llama, monkeypatch):
    targets = {"target_modules": ["v_proj", "down_proj"]}
    models = [adapt(model, **targets).eval() for model in llama]
    bnb_core.optimize(models[1])
    with monkeypatch.context() as patch:
        prompts, project = [], adapters.project
        patch.setattr(adapters, "project", lambda x, layers: prompts.append(x.shape[1]) or project(x, layers))
        seen = [assert_fast(models).logits[-1]]
        assert prompts == [9] * 6

    def after(change):
        for model in models:
            torch.manual_seed(2)
            change(model)
            model.eval()
        logits = assert_fast(models).logits[-1]
        assert not torch.allclose(logits, seen[-1], atol=1e-4)
        seen.append(logits)

    def train(model):
        with monkeypatch.context() as patch:  # the other tests compile that
            patch.setattr("bnb_core.models.optimize.blocks.COMPILES_LAYERS", False)
            step(model.train(), batch(device=model.device))
        torch.optim.SGD(model.parameters(), 0.1).step()

    after(train)
    after(lambda model: (model.add_adapter("other", lora(**targets)), model.set_adapter("other")))
    after(lambda model: model.base_model.disable_adapter_layers())
    after(lambda model: (model.base_model.enable_adapter_layers(), model.merge_adapter()))


def test_only_a_users_own_callback_is_watched(llama, monkeypatch):
    watched, snapshot = [], session.Snapshot
    monkeypatch.setattr(session, "Snapshot", lambda model: watched.append(1) or snapshot(model))
    own = [transformers.MinLengthLogitsProcessor(3, 5, device=llama[0].device)]
    assert_fast(llama, logits_processor=transformers.LogitsProcessorList(own))
    assert not watched
    assert_fast(llama, logits_processor=[transformers.PrefixConstrainedLogitsProcessor(*FORCED.values(), 1)])
    assert watched


def replace_weight(model):
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight = copy.deepcopy(mlp.gate_proj.weight)


@pytest.mark.parametrize(
    "change",
    [
        replace_weight,
        lambda model: model.model.layers[0].self_attn.v_proj.weight.quant_state.absmax.mul_(3),
        lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight * 2),
        lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    ],
    ids=["replaced", "in-place", "moved", "a-number"],
)
def test_a_change_between_calls_or_between_tokens_is_seen(llama, change):
    def streamer(model):
        class Changing(Recorder):
            def put(self, tokens):
                super().put(tokens)
                if len(self) == 4:
                    change(model)

        return Changing()

    before, models = assert_fast(llama), iter(llama)
    during = assert_fast(llama, lambda: {"streamer": streamer(next(models))})
    assert not torch.allclose(during.logits[3], before.logits[3], atol=1e-4)
    assert_fast(llama)


def test_a_streamer_writes_to_the_cache_after_the_next_step_has_started(llama):
    def make():
        cache, streamer = transformers.DynamicCache(), Recorder()
        streamer.put = lambda tokens: cache.get_seq_length() and cache.layers[0].values[:, :, -1].mul_(3)
        return {"past_key_values": cache, "streamer": streamer}

    with torch.inference_mode():
        assert_fast(llama, make)


def test_a_hook_on_the_model_itself_changes_it_between_tokens(llama):
    def change(model, args):
        model.model.norm.variance_epsilon *= 10

    for model in llama:
        model.register_forward_pre_hook(change)
    assert_fast(llama)
    assert decoder(llama[1]).recordings == NEW - 1


def test_a_cache_that_a_callback_keeps_changing(llama):
    outputs = []
    for model in llama:
        cache = transformers.DynamicCache()

        def fade(tokens, scores, cache=cache):
            cache.layers[0].values = cache.layers[0].values * 0.5
            return scores

        outputs.append(generate(model, past_key_values=cache, logits_processor=[fade], max_new_tokens=9))
    assert_same(*outputs)
    assert "keeps changing" in decoder(llama[1]).obstacle


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "no cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        ({"output_hidden_states": True}, "returns hidden_states"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_takes_the_ordinary_path(llama, options, obstacle):
    expected, found = (generate(model, **options) for model in llama)
    assert torch.equal(found.sequences, expected.sequences)
    assert obstacle in decoder(llama[1]).obstacle
    assert_fast(llama)


def test_a_static_cache_that_nobody_sees_is_replaced(llama):
    options = prompt(llama[0]) | {"max_new_tokens": NEW, "eos_token_id": None, "do_sample": False}
    assert torch.equal(llama[1].generate(**options, cache_implementation="static"), llama[0].generate(**options))
    assert f"for {NEW - 1} token(s)" in str(bnb_core.explain(llama[1]))


def test_no_step_runs_beyond_the_last_position(device):
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_head=4, n_layer=1, n_positions=12)
    model = bnb_core.quantize(transformers.GPT2LMHeadModel(config).to(device), progress=False)
    assert_fast(optimized(model), **prompt(model, 1), max_new_tokens=None, max_length=13)


def test_nor_does_one_when_padding_makes_the_cache_longer_than_the_positions(device):
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_head=4, n_layer=1, n_positions=12)
    model = bnb_core.quantize(transformers.GPT2LMHeadModel(config).to(device), progress=False)
    inputs = prompt(model, 1, 12)
    inputs["attention_mask"][:, :4] = 0
    stop = transformers.StoppingCriteriaList([lambda tokens, scores, **_: (tokens[:, 0] >= 0) & (tokens.shape[1] > 16)])
    assert_fast(optimized(model), **inputs, max_new_tokens=50, stopping_criteria=stop)


def test_autocast_around_each_step(llama):
    """As accelerate wraps a forward. Autocast frees its copy of the head after the first one."""
    for model in llama:
        model.forward = torch.autocast(model.device.type, torch.bfloat16)(model.forward)
    litter = []

    def forced(row, tokens):
        litter.extend(torch.full_like(llama[0].lm_head.weight, torch.nan, dtype=torch.bfloat16) for _ in range(4))
        return [len(tokens)]

    expected, found = (torch.stack(generate(model, prefix_allowed_tokens_fn=forced).logits) for model in llama)
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert decoder(llama[1]).tokens == NEW - 1


@pytest.mark.gpu
def test_another_thread_draws_numbers_while_a_step_is_recorded(gpu, monkeypatch):
    record, drawn = replay.Replayer.record, []

    def disturbed(self, step):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(3, device="cuda").sum().item()))
        record(self, lambda: (thread.start(), thread.join(), step())[2])

    monkeypatch.setattr(replay.Replayer, "record", disturbed)
    assert_fast(optimized(quantized(device="cuda"), None))
    assert drawn


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 40], ids=["recorded", "waits-for-the-host"])
def test_float32_experts_in_a_large_batch(gpu, rows):
    plain, fast = optimized(built("MixtralConfig", "cuda", num_local_experts=4), None)
    assert_same(*(generate(model, **prompt(model, rows), do_sample=True) for model in (fast, plain)))
    assert (decoder(fast).obstacle is None) == (rows == 2)


def test_generate_batch(llama):
    if transformers.__version__ < "5":
        pytest.skip("needs transformers 5")
    prompts = [[5, 6, 7, 8], [9, 10]]
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = llama[1].generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False)
    assert len(results) == 2
    for result in results.values():
        tokens = torch.tensor([result.prompt_ids], device=llama[0].device)
        expected = generate(llama[0], input_ids=tokens, max_new_tokens=4).sequences[0, -4:]
        assert result.generated_tokens == expected.tolist()
    assert_fast(llama)


def test_without_a_graph_nothing_is_compiled(monkeypatch):
    monkeypatch.setattr(generation, "can_capture", replay.can_capture)
    plain, fast = optimized(quantized(layers=1))
    assert_same(generate(fast), generate(plain))
    assert decoder(fast).blocks.graphs == decoder(fast).tokens == 0
    assert "needs an NVIDIA GPU" in bnb_core.explain(fast).obstacles["generate"]


def test_a_hook_runs_for_every_token(llama):
    calls = []
    handle = llama[1].model.layers[0].mlp.register_forward_hook(lambda *args: calls.append(1))
    assert_same(generate(llama[1]), generate(llama[0]))
    assert len(calls) == NEW
    assert "hooks" in decoder(llama[1]).obstacle
    handle.remove()
    assert_fast(llama)


def test_a_module_with_a_state_of_its_own_runs_once_for_every_token(llama):
    class Fading(torch.nn.Sequential):
        strength = 8.0

        def forward(self, x):
            self.strength /= 2
            return self.strength * super().forward(x)

    for model in llama:
        model.model.layers[0].mlp = Fading(model.model.layers[0].mlp)
    assert_same(generate(llama[1]), generate(llama[0]))
    assert "Fading" in decoder(llama[1]).obstacle


def test_calls_at_once_and_a_pickle(llama):
    expected, found = assert_fast(llama), []
    threads = [threading.Thread(target=lambda: found.append(generate(llama[1]))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for each in *found, generate(pickle.loads(pickle.dumps(llama[1]))):
        assert_same(each, expected)
    assert len(found) == 2


def built(name, device, bits=4, dtype=torch.float32, **sizes):
    config = getattr(transformers, name)(**DECODER | {"num_hidden_layers": 2} | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device, dtype)
    return bnb_core.quantize(model, bits=bits, progress=False)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Gemma3TextConfig", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("Qwen2Config", {"attn_implementation": "eager"}),
        ("MixtralConfig", {"num_local_experts": 4}),
        ("LlamaConfig", {"bits": 8}),
    ],
    ids=["sliding-window", "eager-attention", "experts", "int8"],
)
def test_other_models(device, name, sizes, monkeypatch):
    if name == "MixtralConfig" and transformers.__version__ < "5":
        pytest.skip("needs transformers 5")
    monkeypatch.setattr(session, "MOST_ROOM", 3)
    assert_fast(optimized(built(name, device, **sizes)))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_transformers_quantized(gpu, bits, tmp_path):
    config = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 2, "head_dim": 64})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    scheme = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_compute_dtype=torch.float16)
    options = {"quantization_config": scheme, "device_map": "auto", "dtype": torch.float16}
    plain, fast = optimized(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options), "inductor")
    expected, found = (torch.stack(generate(model, **FORCED).logits) for model in (plain, fast))
    assert (found - expected).norm() < (0.005 if bits == 4 else 0.02) * expected.norm()
    assert (decoder(fast).tokens, decoder(fast).blocks.graphs) == (NEW - 1, 1)


def test_products_that_may_round_to_int8_are_joined_too(device, monkeypatch):
    graphs, fuse = [], blocks.fuse
    monkeypatch.setattr(blocks, "fuse", lambda traced: (fuse(traced), graphs.append(str(traced.graph))))
    plain = quantized(device=device, layers=1).eval()
    assert_fast((plain, bnb_core.optimize(copy.deepcopy(plain), int8=True, compiler="eager")))
    assert "project_4bit" in graphs[0]
    assert "bnb_core.gemm_4bit" not in graphs[0]


def test_a_step_that_needs_the_host_takes_the_ordinary_path(llama):
    for model in llama:
        model.model.rotary_emb.rope_type = "dynamic"
    assert_same(generate(llama[1]), generate(llama[0]))
    assert "waits for the device" in decoder(llama[1]).obstacle


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str)
def test_a_block_is_four_products_and_one_attention(device, dtype, monkeypatch):
    graphs, fuse = [], blocks.fuse
    monkeypatch.setattr(blocks, "fuse", lambda traced: (fuse(traced), graphs.append(traced.graph)))
    model = adapt(built("LlamaConfig", device, dtype=dtype, head_dim=64, attention_bias=True))
    plain, fast = optimized(model, "inductor" if device == "cuda" else "aot_eager")
    exact = copy.deepcopy(plain).float()
    for layer in exact.modules():
        if isinstance(layer, bnb_core.nn.Linear4bit):
            layer.compute_dtype = torch.float32
    wanted, before, after = (torch.stack(generate(each, **FORCED).logits[1:]) for each in (exact, plain, fast))
    assert (after - wanted).norm() < 1.5 * (before - wanted).norm()
    assert decoder(fast).tokens == NEW - 1
    (graph,) = graphs
    names = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    products = [name.split(".")[1] for name in names if name.startswith("bnb_core")]
    assert products == ["project_4bit", "attend", "project_4bit", "project_4bit", "project_4bit"]
    assert not [name for name in names if "linear" in name]


def test_a_generate_of_the_models_own_keeps_its_stopping_criteria(llama):
    class Brief(transformers.LlamaForCausalLM):
        def generate(self, *args, stopping_criteria=None, **kwargs):
            return super().generate(*args, stopping_criteria=stopping_criteria or [Recorder()], **kwargs)

    llama[0].__class__ = Brief
    plain, fast = optimized(llama[0])
    expected, found = generate(plain), generate(fast)
    assert len(found.logits) == 4
    assert_same(found, expected)
    assert "generate of its own" in decoder(fast).obstacle


def test_a_later_patch_of_the_classes_generate_is_heeded(llama, monkeypatch):
    original = transformers.LlamaForCausalLM.generate
    monkeypatch.setattr(type(llama[1]), "generate", lambda model, **options: original(model, **options | FORCED))
    assert_same(generate(llama[1]), generate(llama[0]))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("Starcoder2Config", {"residual_dropout": 0.3}), ("MixtralConfig", {"router_jitter_noise": 0.3})],
    ids=["dropout", "jitter"],
)
def test_noise_that_is_no_module_takes_the_ordinary_path_in_training(device, name, sizes):
    if name == "MixtralConfig" and transformers.__version__ < "5":
        pytest.skip("needs transformers 5")
    models = [model.train() for model in optimized(built(name, device, **sizes), None)]
    assert_same(*(generate(model, do_sample=True) for model in models))
    assert "call eval() first" in decoder(models[1]).obstacle


def test_a_callback_changes_the_config(device, monkeypatch):
    """A graph holds the config's values as they were, where the stand-in would read them again."""
    plain, fast = optimized(built("MistralConfig", device), None)

    def narrow(tokens, scores):
        if tokens.shape[1] == 11:
            running.config.sliding_window = 2
        return scores

    outputs = []
    for running in plain, fast:
        outputs.append(generate(running, logits_processor=[narrow]))
    assert_same(*outputs)
    assert decoder(fast).recordings == 2


def test_explain_knows_of_a_forward_that_was_replaced_before_the_call(llama):
    """As accelerate replaces it, for a `device_map` of several devices."""
    llama[0].forward = torch.no_grad()(llama[0].forward)
    fast = bnb_core.optimize(llama[0], compiler=None)
    generate(fast)
    assert "replaced its forward" in bnb_core.explain(fast).obstacles["generate"]
