"""`quantize` on transformers' mixture-of-experts models."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_model, save_model
from transformers import AutoConfig, AutoModelForCausalLM

import bnb_core
from bnb_core import functional as F
from bnb_core.nn import Experts4bit, Linear4bit

pytest.importorskip("transformers", minversion="5.1")

SMALL = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
KINDS = {
    "mixtral": {"intermediate_size": 192, "num_local_experts": 4},
    "qwen3_moe": {"moe_intermediate_size": 64, "num_experts": 8},
    # Transposed weights, biases, and a gate of its own.
    "gpt_oss": {"intermediate_size": 64, "num_local_experts": 4},
}


def build(kind):
    config = AutoConfig.for_model(kind, **SMALL, **KINDS[kind])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def quantized(model, **options):
    return bnb_core.quantize(model, progress=False, **options)


def tokens(device="cpu"):
    return torch.randint(96, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)


@torch.no_grad()
def round_like(dense, model):
    """Give a float model the weights that a quantized one decodes to."""
    for name, module in model.named_modules():
        if isinstance(module, Linear4bit):
            dense.get_submodule(name).weight.copy_(F.dequantize_4bit(module.weight, module.quant_state))
        elif isinstance(module, Experts4bit):
            target = dense.get_submodule(name)
            for stack, layer in ((target.gate_up_proj, module.up), (target.down_proj, module.down)):
                (stack.mT if target.is_transposed else stack).copy_(F.dequantize_4bit(layer.weight, layer.quant_state))


def test_the_hooks_of_experts_run_once():
    model, seen = build("mixtral"), []
    experts = model.model.layers[0].mlp.experts
    experts._register_state_dict_hook(lambda module, *_: seen.append(type(module)))
    experts._register_load_state_dict_pre_hook(lambda module, *_: seen.append(type(module)), with_module=True)
    quantized(model).load_state_dict(model.state_dict())
    assert seen == [Experts4bit] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_match_the_dequantized_model(device, kind):
    dense = build(kind).to(device)
    model = quantized(copy.deepcopy(dense))
    assert sum(isinstance(module, Experts4bit) for module in model.modules()) == 2
    assert not any(parameter.ndim == 3 for parameter in model.parameters())
    round_like(dense, model)
    results = [each(tokens(device), labels=tokens(device)) for each in (model, dense)]
    torch.testing.assert_close(results[0].logits, results[1].logits, atol=1e-4, rtol=1e-4)
    for result in results:
        result.loss.backward()
    grads = [each.get_input_embeddings().weight.grad for each in (model, dense)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)


def test_block_takes_little_more_than_a_quarter_of_bfloat16():
    config = AutoConfig.for_model("mixtral", **SMALL | {"hidden_size": 256}, intermediate_size=512)
    experts = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model.layers[0].mlp.experts
    before = sum(tensor.nbytes for tensor in experts.state_dict().values())
    assert sum(tensor.nbytes for tensor in quantized(experts).state_dict().values()) < 0.26 * before


@pytest.mark.parametrize("kind", KINDS)
def test_saves_and_loads(device, kind, tmp_path):
    model = quantized(build(kind), device=device)
    expected = model(tokens(device)).logits
    save_model(model, tmp_path / "model.safetensors")
    fresh = quantized(build(kind), device=device)
    load_model(fresh, tmp_path / "model.safetensors")
    pickled = io.BytesIO()
    torch.save(model.model.layers[0].mlp.experts, pickled)
    fresh.model.layers[0].mlp.experts = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    for each in (fresh, copy.deepcopy(model)):
        assert torch.equal(each(tokens(device)).logits, expected)


def test_loads_into_a_model_on_the_meta_device():
    block = quantized(build("mixtral").model.layers[0].mlp)
    with torch.device("meta"):
        empty = quantized(build("mixtral").model.layers[0].mlp)
    empty.load_state_dict(block.state_dict(), assign=True)
    x = torch.randn(1, 5, 128)
    assert torch.equal(empty(x), block(x))


@pytest.mark.torch_since("2.8")
def test_compiles_whole(device):
    block = quantized(build("mixtral").model.layers[0].mlp.to(device))
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (3, 11):
        x = torch.randn(1, length, 128, device=device, requires_grad=True)
        results = [(y := each(x), *torch.autograd.grad(y.square().sum(), x)) for each in (compiled, block)]
        torch.testing.assert_close(*results)


def test_qlora_lowers_the_loss(device):
    from peft import LoraConfig, get_peft_model

    model = quantized(build("qwen3_moe"), skip="self_attn", device=device)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"])).train()
    optimizer = bnb_core.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(8):
        loss = model(tokens(device), labels=tokens(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]


def test_skip_and_eight_bits_leave_the_experts():
    assert not any(isinstance(module, Experts4bit) for module in quantized(build("mixtral"), skip="experts").modules())
    with pytest.warns(UserWarning, match="they need bits=4"):
        model = quantized(build("mixtral"), bits=8)
    assert model.model.layers[0].mlp.experts.gate_up_proj.dtype is torch.float32


def test_experts_that_do_not_describe_their_gating_are_left_with_a_warning():
    experts = torch.nn.ParameterDict({name: torch.randn(2, 64, 64) for name in ("gate_up_proj", "down_proj")})
    with pytest.warns(UserWarning, match="'0', stay unquantized"):
        assert quantized(torch.nn.Sequential(experts))[0] is experts


def test_nothing_changes_if_experts_do_not_hold_whole_blocks():
    model = build("mixtral")
    experts = model.model.layers[1].mlp.experts
    experts.down_proj = torch.nn.Parameter(torch.randn(4, 3, 5))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts, so nothing was changed.*whole blocks"):
        quantized(model)
    assert not any(isinstance(module, Linear4bit) for module in model.modules())


@pytest.mark.gpu
def test_forward_never_waits_for_the_host(gpu):
    block = quantized(build("qwen3_moe").model.layers[0].mlp.to("cuda", torch.bfloat16))
    x = torch.randn(1, 4, 128, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        block(x)
        with torch.cuda.graph(graph):
            y = block(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, block(x))
