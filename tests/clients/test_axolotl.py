"""axolotl's LoRA kernels, its quantized experts and its expert parallelism, without its trainer."""

import importlib.util
import runpy
from pathlib import Path
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from clients import models, sides
from clients.ranks import on_two_ranks

EXPERTS = "gate_up_proj", "down_proj"


def _trained(model, device):
    from bitsandbytes.optim import AdamW8bit

    return models.train(model, AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=1e-3), device)


def _with_lora_kernels(folder, device):
    from axolotl.kernels import lora

    # Nested scales go through `functional.lib`. axolotl does that, and has its MLP kernel, only on a GPU.
    model = models.with_lora(models.load_nf4(folder, device, nested=device == "cuda"))
    for block in model.base_model.model.model.layers:
        # Its kernel for one projection serves for all four.
        for projection in block.self_attn.children():
            projection.forward = MethodType(lora.apply_lora_o, SimpleNamespace(o_proj=projection, training=True))
        if device == "cuda":
            block.mlp.forward = MethodType(lora.apply_lora_mlp_swiglu, block.mlp)
    return _trained(model, device), models.bits_per_weight(model)


def _by_its_qkv_kernel(folder, device):
    """The three outputs side by side and the input's gradient, by the kernel and by the layers themselves."""
    from axolotl.kernels import lora

    model = models.with_lora(models.load_nf4(folder, device, nested=device == "cuda"), init_lora_weights=False)
    attention = model.to(models.dtype_for(device)).train().base_model.model.model.layers[0].self_attn
    x = torch.randn(2, 9, 256).to(device, models.dtype_for(device)).requires_grad_()
    plain = torch.cat([layer(x) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)], -1)
    fused = torch.cat(lora.apply_lora_qkv(attention, x, inplace=False), -1)
    return [(y.detach(), *torch.autograd.grad(y.square().sum(), x)) for y in (fused, plain)]


def _with_quantized_experts(folder, device, bits):
    from axolotl.monkeypatch import moe_quant
    from bitsandbytes.nn.parametrize import replace_parameter_4bit
    from transformers import AutoModelForCausalLM

    moe_quant.patch_moe_quantization_on_load(SimpleNamespace(load_in_8bit=bits == 8))
    moe_quant.patch_peft_target_parameters_matching()
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=models.dtype_for(device), device_map=device, experts_implementation="eager"
    )
    stacks = [(block.mlp.experts, name) for block in model.model.layers for name in EXPERTS]
    if device == "cpu":
        # Its loading hook leaves the CPU's weights alone. These are the calls that it makes.
        for experts, name in stacks:
            moe_quant.replace_parameter_8bit(experts, name) if bits == 8 else replace_parameter_4bit(
                experts, name, True
            )
    model = models.with_lora(model, target_modules=[], target_parameters=[f"experts.{name}" for name in EXPERTS])
    # Its int8 experts decode to float32, and rely on the trainer's autocast. Casts must not outlive a step.
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
        losses = _trained(model, device)
    return losses, [
        8 * each.parametrizations[name].original.nbytes / getattr(each, name).numel() for each, name in stacks
    ]


def _flatten_for_upstream():
    """On a CPU, upstream quantizes only matrices to int8. Its CUDA path takes a stack's rows, as we do."""
    import bitsandbytes as bnb

    def by_rows(stack, quantize=bnb.functional.int8_vectorwise_quant):
        codes, *rest = quantize(stack.flatten(0, -2))
        return codes.view(stack.shape), *rest

    if "+bnbcore" not in bnb.__version__:
        bnb.functional.int8_vectorwise_quant = by_rows


def train(llama, mixtral, device):
    if device == "cpu":
        _flatten_for_upstream()
    results = {"kernels": sides.attempt(_with_lora_kernels, llama, device)}
    results["qkv"] = sides.attempt(_by_its_qkv_kernel, llama, device)
    return results | {bits: sides.attempt(_with_quantized_experts, mixtral, device, bits) for bits in (4, 8)}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    # Every token goes to every expert, so that rounding cannot change the routing.
    return models.save("mixtral", tmp_path_factory.mktemp("mixtral"), num_local_experts=2, num_experts_per_tok=2)


def test_lora_kernels(both, llama, mixtral, device):
    (losses, bits), (upstreams, _) = (sides.succeeded(side["kernels"]) for side in both(train, llama, mixtral, device))
    models.assert_packed(bits)
    models.assert_learns_as_upstream(losses, upstreams)


def test_qkv_kernel(both, llama, mixtral, device):
    (fused, plain), (upstreams, _) = (sides.succeeded(side["qkv"]) for side in both(train, llama, mixtral, device))
    for expected in plain, upstreams:
        assert max(map(models.error, fused, expected)) < (1e-3 if device == "cpu" else 0.02)


@pytest.mark.parametrize("bits", [4, 8])
def test_lora_on_quantized_experts(both, llama, mixtral, device, bits):
    (losses, widths), (upstreams, _) = (sides.succeeded(side[bits]) for side in both(train, llama, mixtral, device))
    assert widths == [bits] * (models.LAYERS * len(EXPERTS))
    models.assert_learns_as_upstream(losses, upstreams)


def _scatter():
    """Rank 0 has four quantized experts, and gives rank 1 two of them."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    # Its package would import the whole trainer.
    path = Path(importlib.util.find_spec("axolotl").origin).parent / "integrations/expert_parallel/bnb.py"
    experts, whole = torch.nn.Module(), None
    experts.weight = torch.nn.Parameter(torch.randn(4, 64, 256, generator=torch.Generator().manual_seed(0)))
    if dist.get_rank() == 0:
        replace_parameter_4bit(experts, "weight", compress_statistics=True)
        whole = experts.weight
    runpy.run_path(str(path))["scatter_quantized_expert"](experts, "weight", 2, [0, 1])
    return whole, experts.weight, sorted(experts.state_dict())


def scatter():
    return on_two_ranks(_scatter)


def test_expert_parallelism(both):
    ours, theirs = both(scatter)
    wholes, shares, keys = zip(*ours, strict=True)
    assert torch.equal(torch.cat(shares), wholes[0])
    assert list(keys) == [rank[2] for rank in theirs]
