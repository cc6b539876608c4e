"""FSDP1 on two ranks with RAM-efficient loading, where only rank 0 needs to keep the weights."""

import os

import pytest
import torch
import torch.distributed as dist

from clients import models
from clients.ranks import on_two_ranks

# transformers 5 leaves weights on every rank's CPU. Release 4, and axolotl, send other ranks' to the meta device.
PLACES = "cpu", "meta"


def _keep_on(place, model):
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            attributes = vars(parameter) if hasattr(parameter, "quant_state") else {}
            options = {**attributes, "requires_grad": parameter.requires_grad}
            setattr(module, name, type(parameter)(parameter.data.to(place), **options))


def _train(folder, device):
    from peft.utils.other import fsdp_auto_wrap_policy
    from torch.distributed.fsdp import FullyShardedDataParallel

    from bitsandbytes.optim import AdamW8bit

    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    if device == "cpu":
        # FSDP refuses to broadcast a CPU's weights, although gloo can.
        torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states = lambda states: None
    results, target = {}, torch.empty(0, device=device).device
    for place in PLACES:
        model = models.load_nf4(folder, str(target), storage=models.dtype_for(device))
        model = models.with_lora(model).to(models.dtype_for(device))
        if place == "meta":
            _keep_on("meta" if dist.get_rank() else "cpu", model)
        bits = models.bits_per_weight(model)
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=fsdp_auto_wrap_policy(model), device_id=target, sync_module_states=True,
            param_init_fn=lambda module: module.to_empty(device=target, recurse=False),
        )  # fmt: skip
        optimizer = AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        results[place] = models.train(model, optimizer, device), bits
    return results


def sharded(folder, device):
    return on_two_ranks(_train, folder, device)


@pytest.mark.parametrize("place", PLACES)
def test_ram_efficient_loading(both, llama, device, place):
    ours, theirs = ([rank[place] for rank in side] for side in both(sharded, llama, device))
    for (losses, bits), (upstreams, _) in zip(ours, theirs, strict=True):
        models.assert_packed(bits)
        models.assert_learns_as_upstream(losses, upstreams)
    # The ranks have the same batch, so garbage in one rank's scales would part them.
    assert ours[0][0] == ours[1][0]
