"""A small model, the ways to spread it over ranks, and its training loop."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import bnb_core
from bnb_core._torch.sharding import local

WIDTH, BATCH = 256, 16


class Recipe(NamedTuple):
    """Without `bits`, all weights are trained. With them, adapters and biases are."""

    bits: int | None = 4
    storage: torch.dtype = torch.uint8
    dtype: torch.dtype = torch.float32
    compute_dtype: torch.dtype | None = None


QLORA = Recipe()


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs)
        self.lora_a, self.lora_b = nn.Linear(inputs, 16, bias=False), nn.Linear(16, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


def build(device, recipe, seed=0):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(Adapted(WIDTH, 2 * WIDTH), nn.GELU(), Adapted(2 * WIDTH, WIDTH)) for _ in range(2)]
    model = nn.Sequential(*blocks).to(device, recipe.dtype)
    if recipe.bits is None:
        return model
    options = {"quant_storage": recipe.storage, "compute_dtype": recipe.compute_dtype} if recipe.bits == 4 else {}
    return bnb_core.quantize(model, bits=recipe.bits, skip="lora_*", quantize_head=True, progress=False, **options)


def shards_integers(device):
    module = nn.Linear(8, 8)
    module.weight = nn.Parameter(module.weight.to(torch.uint8), requires_grad=False)
    try:
        fully_shard(module, mesh=mesh_of(device), mp_policy=MixedPrecisionPolicy(torch.bfloat16)).unshard()
    except RuntimeError:
        return False
    return module.weight.dtype is torch.uint8


def skip_unless_torch_shards(ranks, recipe):
    integers = recipe.bits == 8 or (recipe.bits == 4 and not recipe.storage.is_floating_point)
    if integers and not all(ranks.run(shards_integers)):
        pytest.skip("this torch's fully_shard takes only floating-point parameters")


@functools.cache
def mesh_of(device, sizes=None):
    """Made once, since a mesh's groups last as long as the process, and each has a thread that polls."""
    return init_device_mesh(device, sizes or (dist.get_world_size(),))


def ddp(model, device):
    return DistributedDataParallel(model)


def fsdp1(model, device, param_dtype=None, use_orig_params=True):
    units = (Adapted,) if use_orig_params else (Adapted, nn.Linear)
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=lambda module, recurse, **_: recurse or type(module) in units,
        mixed_precision=MixedPrecision(param_dtype),
        device_id=torch.empty(0, device=device).device,
        use_orig_params=use_orig_params,
    )


def flat_fsdp1(model, device):
    """Without the original parameters, a unit is all frozen or all trained."""
    for layer in model.modules():
        if isinstance(layer, Adapted):
            layer.base.requires_grad_(False)
    return fsdp1(model, device, use_orig_params=False)


def fsdp2(model, device, param_dtype=None):
    options = {"mesh": mesh_of(device), "mp_policy": MixedPrecisionPolicy(param_dtype)}
    for block in model:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def optimizer_for(model):
    return bnb_core.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=2e-3)


def train(model, optimizer, steps, device, dtype=torch.float32, alone=False):
    """The loss of each step, over a batch that the ranks divide unless this one is `alone`."""
    size, rank = (1, 0) if alone else (dist.get_world_size(), dist.get_rank())
    losses = []
    for step in steps:
        x = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step % 2))
        x = x.chunk(size)[rank].to(device, dtype)
        loss = nn.functional.mse_loss(model(x).float(), x.float().roll(1, dims=1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    curve = torch.stack(losses)
    if not alone:
        dist.all_reduce(curve)
    return (curve / size).tolist()


def held_bytes(model, optimizer):
    """The memory behind this rank's frozen weights, and that behind its optimizer state."""
    frozen = sum(local(p).untyped_storage().nbytes() for p in model.parameters() if not p.requires_grad)
    tensors = {value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)}
    return frozen, sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def save(model, optimizer, folder, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
