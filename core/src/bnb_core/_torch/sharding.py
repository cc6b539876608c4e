"""Tensors that are spread over processes. torch's `DTensor` is slow to import, so this knows it by its attributes."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_sharded(tensor: object) -> bool:
    """Whether this is a `DTensor`, even one that every process holds whole, or that class."""
    return hasattr(tensor, "device_mesh")


def check_gathers_intact(storage: torch.dtype, device_type: str) -> None:
    """Refuse to shard packed data whose bits `fully_shard` would change.

    It gathers through `_foreach_copy_`, which on CUDA may widen 16-bit floats and so turn all NaNs into the same one.
    About one word in a thousand of a packed weight reads as a NaN.
    """
    if storage not in (torch.float16, torch.bfloat16) or not hasattr(torch, "_foreach_copy_"):
        return
    nans = torch.tensor([0x7FFE, -2], dtype=torch.int16, device=device_type)
    copied = torch.empty_like(nans)
    torch._foreach_copy_([copied.view(storage)], [nans.view(storage)])
    if not torch.equal(copied, nans):
        raise ValueError(
            f"fully_shard would corrupt a weight packed as {storage}, because this torch's copy on {device_type} "
            "changes the bits of NaNs. Quantize with quant_storage=torch.uint8, or, if this torch cannot shard "
            "integers, with torch.float32 and no param_dtype"
        )


def layout(tensor: Any) -> Hashable:
    """What tensors that are spread alike have in common."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def last_split_dim(tensor: Any) -> int:
    """A shard holds all of every dimension after this one."""
    return max((getattr(placement, "dim", 0) for placement in getattr(tensor, "placements", ())), default=0)


def local(tensor: Any) -> Tensor:
    """This process's shard, in the same memory."""
    with torch.no_grad():
        shard: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return shard


def _placements(model: Any, leading: int) -> list[Any]:
    """Those of `model`, for a tensor that has `leading` more dimensions in front."""

    def shifted(shard: Any) -> Any:
        strides = {"split_factor": shard.split_factor} if hasattr(shard, "split_factor") else {}
        return type(shard)(shard.dim + leading, **strides)

    return [shifted(placement) if hasattr(placement, "dim") else placement for placement in model.placements]


def shard_like(tensor: Any, model: Any, leading: int = 0) -> Tensor:
    """The part of `tensor`, itself whole or sharded, that goes with this process's shard of `model`."""
    if not is_sharded(model):
        whole: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
        return whole
    if not is_sharded(tensor):
        tensor = type(model).from_local(tensor, model.device_mesh, run_check=False)
    elif tensor.device_mesh != model.device_mesh:
        raise ValueError(
            f"it is sharded over {tensor.device_mesh}, but its parameter over {model.device_mesh}; "
            "torch.distributed.checkpoint can save for one and load for the other"
        )
    placements = _placements(model, leading)
    return local(tensor if list(tensor.placements) == placements else tensor.redistribute(placements=placements))


def join_like(shard: Tensor, model: Any, shape: tuple[int, ...], leading: int = 0) -> Tensor:
    """The inverse of `shard_like`: a `DTensor` of `shape`. Nothing is sent."""
    stride = torch.empty(shape, device="meta").stride()
    joined: Tensor = type(model).from_local(
        shard, model.device_mesh, _placements(model, leading), run_check=False, shape=torch.Size(shape), stride=stride
    )
    return joined


def sum_over_shards(model: Any, values: Tensor) -> Tensor:
    """Add up `values` from the processes that hold different parts of `model`."""
    mesh = model.device_mesh
    total = values.to(mesh.device_type, copy=True)
    for axis, placement in enumerate(model.placements):
        if hasattr(placement, "dim"):
            dist.all_reduce(total, group=mesh.get_group(axis))
    return total.to(values.device)
