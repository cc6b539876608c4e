"""An optimized model on several ranks, against plain peft in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import bnb_core
from distributed.training import ddp, mesh_of, optimizer_for

pytest.importorskip("peft")
pytestmark = pytest.mark.torch_since("2.8")


def fsdp2(model, device):
    for block in model.get_base_model().model.layers:
        fully_shard(block, mesh=mesh_of(device))
    return fully_shard(model, mesh=mesh_of(device))


def curves(device, spread, is_optimized_first):
    from models.optimize import families

    def built():
        model = families.quantized("llama", device, quant_storage=torch.float32)
        return families.checkpointed(families.adapt(model), use_reentrant=False)

    def curve(model, tokens):
        optimizer, losses = optimizer_for(model), []
        for _ in range(6):
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    tokens, compiler = (
        families.batch("llama", device, rows=4)["input_ids"],
        "inductor" if device == "cuda" else "aot_eager",
    )
    if is_optimized_first:
        model = spread(bnb_core.optimize(built(), compiler=compiler), device)
    else:
        model = bnb_core.optimize(spread(built(), device), compiler=compiler)
    losses = curve(model, tokens.chunk(dist.get_world_size())[dist.get_rank()])
    dist.all_reduce(losses)
    return (losses / dist.get_world_size()).tolist(), curve(built(), tokens).tolist(), families.obstacles(model)


@pytest.mark.parametrize(("spread", "is_optimized_first"), [(ddp, True), (fsdp2, True), (fsdp2, False)])
def test_follows_plain_peft(ranks, spread, is_optimized_first):
    for curve, expected, obstacles in ranks.run(curves, spread, is_optimized_first):
        assert expected[-1] < 0.99 * expected[0]
        assert curve == pytest.approx(expected, rel=2e-4 if ranks.device == "cpu" else 1e-3)
        assert [name for name in obstacles if not name.endswith("lm_head")] == []
