"""A model that is split among ranks computes, trains and saves as it does in one process."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import bnb_core
import bnb_core.hf
from bnb_core.hf.placing import Placing
from bnb_core.nn.module4 import Module4bit
from distributed.training import mesh_of
from hf.tiny import build, logits, needs_loader, tokens

pytestmark = needs_loader
# Four ranks need four heads of keys, and each rank whole blocks.
SIZES = {"num_key_value_heads": 4, "head_dim": 64}
KINDS = "qwen2", "qwen3_moe", "gpt_oss"


def quantized(kind, device="cpu"):
    return bnb_core.quantize(build(kind, **SIZES), device=device, progress=False)


def load(folder, **options):
    from transformers.distributed import DistributedConfig

    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK="0", WORLD_SIZE=str(dist.get_world_size()))
    config = DistributedConfig(tp_size=dist.get_world_size())
    finish = Placing.finish

    def checked_finish(placing, devices):
        dense = [placing.model.get_parameter(key) for key in placing.plan]
        assert all(weight.is_meta or weight.numel() == 1 for weight in dense), "memory was taken for dense weights"
        finish(placing, devices)

    with patch.object(Placing, "finish", checked_finish):
        return bnb_core.hf.from_pretrained(AutoModelForCausalLM, folder, distributed_config=config, **options)


def held(model):
    """The bytes that codes and scales keep alive, for each layer."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Module4bit)}
    return {
        name: [tensor.untyped_storage().nbytes() for tensor in (layer.weight, layer.quant_state.absmax)]
        for name, layer in layers.items()
    }


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def lora_gradients(model, adapter, **options):
    model.enable_input_require_grads()
    model = bnb_core.hf.get_peft_model(
        model, LoraConfig(target_modules=r".*\.[qkvo]_proj|.*mlp\.\w+_proj", r=4, **options)
    )
    if not adapter:
        adapter |= {key: 0.05 * torch.randn_like(each) for key, each in get_peft_model_state_dict(model).items()}
    set_peft_model_state_dict(model, adapter)
    model(tokens(model.device), labels=tokens(model.device)).loss.backward()
    return {name: whole(each.grad) for name, each in model.named_parameters() if each.requires_grad}


def check_against_one_process(model, kind):
    single, ranks, adapter = quantized(kind, model.device), dist.get_world_size(), {}
    torch.testing.assert_close(logits(model), logits(single), atol=1e-3, rtol=0)
    split = [name for name, layer in model.named_modules() if isinstance(layer, Module4bit) and hasattr(layer, "share")]
    assert len(split) >= {"qwen2": 14, "qwen3_moe": 12, "gpt_oss": 4}[kind]
    for name in split:
        count = single.get_submodule(name).quant_state.shape.numel() // ranks
        assert held(model)[name] == [count // 2, 4 * count // 64]
    expected = lora_gradients(single, adapter)
    assert all(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(lora_gradients(model, adapter), expected, atol=1e-4, rtol=1e-3)


def shard_and_check(device, kind):
    check_against_one_process(bnb_core.shard(quantized(kind, device), mesh_of(device)), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_shard_matches_one_process(ranks, kind):
    ranks.run(shard_and_check, kind)


def bfloat16_blocks(device):
    def block(kind, split):
        model = bnb_core.quantize(build(kind, torch.bfloat16, **SIZES), device=device, progress=False)
        model = bnb_core.shard(model, mesh_of(device)) if split else model
        torch.manual_seed(0)
        model = bnb_core.hf.get_peft_model(model, LoraConfig(target_modules=r".*_proj", init_lora_weights=False))
        return model.get_base_model().model.layers[0].mlp

    for kind in "qwen2", "qwen3_moe":
        blocks = block(kind, split=True), block(kind, split=False)
        # A single token often leaves a rank's experts without a row.
        for rows in 1, 1, 1, 1, 70:
            x, found = torch.randn(1, rows, 128).to(device, torch.bfloat16).requires_grad_(), []
            for each in blocks:
                y, trained = each(x).float(), [weight for weight in each.parameters() if weight.requires_grad]
                found.append([y, *torch.autograd.grad(y.square().sum(), [x, *trained])])
            assert all((ours - single).norm() <= 0.03 * single.norm() for ours, single in zip(*found, strict=True))


def test_bfloat16_blocks_match_one_process_down_to_one_token(ranks):
    ranks.run(bfloat16_blocks)


def shard_with_trained_norms(device):
    single, model = quantized("qwen3_moe"), bnb_core.shard(quantized("qwen3_moe"), mesh_of(device))
    expected = lora_gradients(single, adapter := {}, modules_to_save=["q_norm"])
    found = lora_gradients(model, adapter, modules_to_save=["q_norm"])
    assert any("q_norm" in name for name in found)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_a_copied_norm_of_split_heads_gets_the_whole_gradient(two_ranks):
    two_ranks.run(shard_with_trained_norms)


def shard_with_dense_layers(device, folder):
    single, model = (bnb_core.quantize(build("qwen2", **SIZES), skip="mlp", progress=False) for _ in range(2))
    bnb_core.shard(model, mesh_of(device)).save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    assert torch.equal(
        logits(bnb_core.hf.from_pretrained(AutoModelForCausalLM, folder, device_map="cpu")), logits(single)
    )
    expected = lora_gradients(single, adapter := {})
    torch.testing.assert_close(lora_gradients(model, adapter), expected, atol=1e-4, rtol=1e-3)


def test_layers_that_were_skipped_are_split_and_adapted_too(two_ranks, tmp_path):
    two_ranks.run(shard_with_dense_layers, tmp_path)


def quantize_while_loading(device, kind, folder):
    model = load(folder / "dense", quantization_config=bnb_core.hf.QuantizationConfig())
    model.save_pretrained(folder / "two")
    check_against_one_process(model, kind)


def load_quantized(device, kind, folder):
    model = load(folder / "two")
    model.save_pretrained(folder / "four")
    check_against_one_process(model, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_saves_and_loads_at_another_size(two_ranks, four_ranks, tmp_path, kind):
    build(kind, **SIZES).save_pretrained(tmp_path / "dense")
    two_ranks.run(quantize_while_loading, kind, tmp_path)
    four_ranks.run(load_quantized, kind, tmp_path)
    single = AutoModelForCausalLM.from_pretrained(tmp_path / "four", device_map="cpu")
    torch.testing.assert_close(logits(single), logits(quantized(kind)), atol=1e-5, rtol=0)


def split_by(route, folder):
    if route == "shard":
        return bnb_core.shard(quantized("qwen3_moe"), mesh_of("cpu"))
    return load(folder / "dense", quantization_config=bnb_core.hf.QuantizationConfig())


def train_and_save(device, folder, route):
    model = split_by(route, folder)
    torch.manual_seed(dist.get_rank())  # the ranks draw different adapters
    model = bnb_core.hf.get_peft_model(model, LoraConfig(target_modules=["q_proj", "o_proj"], r=4))
    optimizer = bnb_core.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad], 1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "adapter", is_main_process=dist.get_rank() == 0)
    return logits(model).tolist()


def load_adapter(device, folder, route):
    return logits(bnb_core.hf.load_peft_model(split_by(route, folder), folder / "adapter")).tolist()


@pytest.mark.parametrize("route", ["shard", "from_pretrained"])
def test_an_adapter_that_was_trained_on_two_ranks_loads_on_one_and_on_four(two_ranks, four_ranks, tmp_path, route):
    build("qwen3_moe", **SIZES).save_pretrained(tmp_path / "dense")
    results = [*two_ranks.run(train_and_save, tmp_path, route), *four_ranks.run(load_adapter, tmp_path, route)]
    expected = logits(bnb_core.hf.load_peft_model(quantized("qwen3_moe"), tmp_path / "adapter"))
    assert (expected - logits(quantized("qwen3_moe"))).abs().max() > 1
    torch.testing.assert_close(torch.tensor(results), expected.expand(6, -1, -1, -1), atol=1e-3, rtol=0)


class Gated(nn.Module):
    def __init__(self, hidden=256):
        super().__init__()
        self.first, self.last = nn.Linear(96, 256), nn.Linear(256, 8)
        self.gate_up, self.down = nn.Linear(256, 2 * hidden), nn.Linear(hidden, 256)

    def forward(self, x):
        gate, up = self.gate_up(self.first(x)).chunk(2, -1)
        return self.last(self.down(gate.sigmoid() * up))


PLAN = {"first": "colwise_gather_output", "gate_up": "packed_colwise", "down": "rowwise", "last": "rowwise_split_input"}


def gated(device, seed=0, **sizes):
    torch.manual_seed(seed)
    return bnb_core.quantize(Gated(**sizes), device=device, progress=False)


def results(model, device):
    x = torch.linspace(-3, 3, 480, device=device).view(5, 96).requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *(layer.bias for layer in model.children())])


def save_every_style(device, folder):
    model = bnb_core.shard(gated(device), mesh_of(device), PLAN)
    torch.testing.assert_close(results(model, device), results(gated(device), device), atol=1e-4, rtol=1e-4)
    dcp.save(model.state_dict(), checkpoint_id=folder)


def load_every_style(device, folder):
    model = bnb_core.shard(gated(device, seed=1), mesh_of(device), PLAN)
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    torch.testing.assert_close(results(model, device), results(gated(device), device), atol=1e-4, rtol=1e-4)
    model.load_state_dict(gated(device, seed=2).state_dict())
    torch.testing.assert_close(results(model, device), results(gated(device, seed=2), device), atol=1e-4, rtol=1e-4)


def test_a_distributed_checkpoint_loads_at_another_size(ranks, four_ranks, tmp_path):
    if ranks.device == "cuda" and ranks.size > 1:
        pytest.skip("torch 2.11 crashes when gloo gathers a DTensor on a GPU")
    ranks.run(save_every_style, tmp_path)
    four_ranks.run(load_every_style, tmp_path)


def refusals(device, folder):
    model = gated(device, hidden=384)
    with pytest.raises(ValueError, match=r"384 columns of down .* ranks work: 2, 3, 6\. For 4 ranks, .* blocksize=32"):
        bnb_core.shard(model, mesh_of(device), PLAN)
    with pytest.raises(ValueError, match="splits no layer"):
        bnb_core.shard(model, mesh_of(device))
    with pytest.raises(ValueError, match="No module is named"):
        bnb_core.shard(model, mesh_of(device), {"dowm": "rowwise"})
    with pytest.raises(ValueError, match="a 4-bit layer takes one of"):
        bnb_core.shard(model, mesh_of(device), {"down": "sequence_parallel"})
    assert not any(hasattr(layer, "share") for layer in model.modules())
    with pytest.raises(ValueError, match="is sharded, so nothing was changed"):
        bnb_core.dequantize(bnb_core.shard(gated(device), mesh_of(device), PLAN))
    with pytest.raises(ValueError, match=r"128 columns of model\.layers\.0\.self_attn\.o_proj.* ranks work: 2\."):
        load(folder, quantization_config=bnb_core.hf.QuantizationConfig())
    with pytest.raises(ValueError, match="only 4-bit layers can be split"):
        load(folder, quantization_config=bnb_core.hf.QuantizationConfig(bits=8))


def test_a_cut_inside_a_block_is_refused_with_the_sizes_that_work(four_ranks, tmp_path):
    build("qwen2", num_key_value_heads=4).save_pretrained(tmp_path)
    four_ranks.run(refusals, tmp_path)
