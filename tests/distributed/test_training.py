"""Training on several ranks against training in one process."""

from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from distributed.training import (
    QLORA,
    WIDTH,
    Recipe,
    build,
    ddp,
    fsdp1,
    fsdp2,
    held_bytes,
    optimizer_for,
    skip_unless_torch_shards,
    train,
)

STEPS = range(8)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def both_ways(device, spread, recipe):
    """For one process and then for the ranks: the curve, and the bytes of frozen weights and of optimizer state."""
    results = []
    for alone in True, False:
        model = build(device, recipe) if alone else spread(build(device, recipe), device)
        optimizer = optimizer_for(model)
        results.append((train(model, optimizer, STEPS, device, recipe.dtype, alone), *held_bytes(model, optimizer)))
    return results


def compiled_fsdp2(model, device):
    torch.compiler.reset()
    for block in model:
        for index in 0, 2:
            block[index] = checkpoint_wrapper(block[index])
            block[index].compile(fullgraph=True, backend="aot_eager")
    return fsdp2(model, device)


@pytest.mark.parametrize(
    ("spread", "recipe", "tolerance"),
    [
        pytest.param(ddp, QLORA, 1e-4, id="ddp-qlora"),
        pytest.param(ddp, Recipe(compute_dtype=BF16), 2e-3, id="ddp-bias-of-another-dtype"),
        pytest.param(ddp, Recipe(bits=8), 5e-3, id="ddp-int8"),
        pytest.param(fsdp2, Recipe(bits=None), 1e-4, id="fsdp2-adamw8bit"),
        pytest.param(fsdp2, QLORA, 1e-4, id="fsdp2-qlora"),
        pytest.param(fsdp2, Recipe(storage=FP32, dtype=BF16), 2e-3, id="fsdp2-qlora-bfloat16"),
        pytest.param(fsdp2, Recipe(storage=FP32, compute_dtype=BF16), 2e-3, id="fsdp2-bias-of-another-dtype"),
        pytest.param(fsdp2, Recipe(bits=8), 5e-3, id="fsdp2-int8"),
        pytest.param(compiled_fsdp2, Recipe(storage=FP32), 1e-4, id="fsdp2-compiled-and-checkpointed"),
    ],
)
def test_curve_and_memory(ranks, spread, recipe, tolerance):
    if spread is not ddp:
        skip_unless_torch_shards(ranks, recipe)
    share = 1 if spread is ddp else 1 / ranks.size
    for (expected, *whole), (curve, *held) in ranks.run(both_ways, spread, recipe):
        assert expected[-1] < 0.98 * expected[1]
        assert curve == pytest.approx(expected, rel=tolerance)
        assert held == pytest.approx([share * size for size in whole], rel=0.02)


def flat_shards(device, recipe):
    alone, model = build(device, recipe), fsdp1(build(device, recipe), device)
    expected = train(alone, optimizer_for(alone), STEPS, device, recipe.dtype, alone=True)
    curve = train(model, optimizer_for(model), STEPS, device, recipe.dtype)
    return curve, expected, [sum(p.nbytes for p in each.parameters()) for each in (model, alone)]


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_first_fsdp(ranks, dtype):
    for curve, expected, (held, whole) in ranks.run(flat_shards, Recipe(storage=dtype, dtype=dtype)):
        # Its shards cut parameters anywhere, so the optimizer's blocks are not those of one process.
        assert curve == pytest.approx(expected, rel=5e-3)
        assert held == pytest.approx(whole / ranks.size, rel=0.02)


def intact_or_refused(device, spread, storage, param_dtype, dtype):
    model = build(device, Recipe(storage=storage, dtype=dtype))
    layer, seen = model[1][2].base, []
    # Every 16-bit pattern, so every kind of NaN.
    bits = torch.arange(-(2**15), 2**15, 2, dtype=torch.int16, device=device)
    layer.weight.detach().view(-1).view(torch.int16).copy_(bits + (bits // 2 % 2))
    expected = layer.weight.detach().view(torch.uint8).clone()
    layer.register_forward_pre_hook(lambda *_: seen.append(layer.weight.detach().view(torch.uint8).clone()))
    try:
        model = spread(model, device, param_dtype)
    except ValueError as error:
        return device == "cuda" and "would corrupt" in str(error)
    model(torch.randn(2, WIDTH, device=device)).sum().backward()
    return torch.equal(seen[0], expected)


@pytest.mark.parametrize(
    ("spread", "storage", "dtype"),
    [
        pytest.param(fsdp2, torch.uint8, FP32, id="fsdp2-uint8"),
        pytest.param(fsdp2, BF16, FP32, id="fsdp2-bfloat16-beside-float32"),
        pytest.param(fsdp2, BF16, BF16, id="fsdp2-all-bfloat16"),
        pytest.param(fsdp1, BF16, BF16, id="fsdp1-all-bfloat16"),
    ],
)
def test_mixed_precision_changes_no_bit(ranks, spread, storage, dtype):
    skip_unless_torch_shards(ranks, Recipe(storage=storage))
    assert all(ranks.run(intact_or_refused, spread, storage, BF16, dtype))


def lossy_copy_is_refused(device):
    def copy_as_cuda_may(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source.masked_fill(source.isnan(), torch.nan))

    with mock.patch.object(torch, "_foreach_copy_", copy_as_cuda_may):
        fsdp2(build(device, Recipe(storage=FP32)), device)
        with pytest.raises(ValueError, match=r"would corrupt.*quant_storage=torch\.uint8"):
            fsdp2(build(device, Recipe(storage=BF16)), device)


def test_a_torch_whose_gather_changes_nans(two_ranks):
    two_ranks.run(lossy_copy_is_refused)


def cast_is_refused(device, spread, storage, param_dtype):
    model = spread(build(device, Recipe(storage=storage, dtype=storage)), device, param_dtype)
    with pytest.raises(ValueError, match=f"packed as {storage} and has been cast to {param_dtype}"):
        model(torch.randn(2, WIDTH, device=device))


@pytest.mark.parametrize("spread", [fsdp1, fsdp2])
@pytest.mark.parametrize(("storage", "param_dtype"), [(BF16, FP16), (FP32, BF16)], ids=["same-size", "narrower"])
def test_mixed_precision_that_would_cast_the_weight(two_ranks, spread, storage, param_dtype):
    two_ranks.run(cast_is_refused, spread, storage, param_dtype)


def cast_after_sharding(device):
    x, recipe = torch.randn(2, WIDTH), Recipe(storage=BF16, dtype=BF16)
    assert torch.equal(fsdp2(build(device, recipe), device).float()(x), build(device, recipe).float()(x))


def test_casting_a_sharded_model_spares_its_packed_weights(two_ranks):
    two_ranks.run(cast_after_sharding)
