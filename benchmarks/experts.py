"""Decodes one token through a block of experts: NF4 beside each of transformers' bf16 implementations."""

import copy
import itertools

import torch
from transformers import AutoConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import bnb_core
import harness

BLOCKS = {
    "Mixtral 8x7B": (MixtralExperts, AutoConfig.for_model("mixtral", hidden_size=4096, intermediate_size=14336)),
    "Qwen3-30B-A3B": (
        Qwen3MoeExperts,
        AutoConfig.for_model(
            "qwen3_moe", hidden_size=2048, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8
        ),
    ),
}
# These never wait for the host, so a graph can capture them.
CAPTURABLE = ("batched_mm", "grouped_mm")


def _row(name: str, experts: torch.nn.Module, hidden: int, top_k: int, capturable: bool) -> list[str]:
    x = torch.randn(1, hidden, device="cuda", dtype=torch.bfloat16)
    weights = torch.rand(1, top_k, device="cuda").softmax(1)
    # Successive tokens go to other experts, which keeps the L2 cache cold.
    routes = torch.randperm(experts.num_experts, device="cuda").view(-1, 1, top_k)
    calls = [lambda route=route: experts(x, route, weights) for route in routes]
    turns = itertools.cycle(calls)
    wall = harness.wall_time(lambda: next(turns)())
    graph = f"{harness.gpu_time(calls):.0f}" if capturable else ""
    return [name, f"{sum(t.nbytes for t in experts.state_dict().values()) / 1e6:.0f}", f"{wall:.0f}", graph]


@torch.no_grad()
def main() -> None:
    print(harness.card())
    for name, (kind, config) in BLOCKS.items():
        with torch.device("cuda"):
            dense = kind(config).bfloat16()
        for stack in dense.parameters():
            stack.normal_(std=0.02)
        sizes = config.hidden_size, config.num_experts_per_tok
        rows = [_row("NF4", bnb_core.quantize(copy.deepcopy(dense), progress=False), *sizes, True)]
        for implementation in ("eager", *CAPTURABLE):
            config._experts_implementation = implementation
            rows.append(_row(f"bf16, `{implementation}`", dense, *sizes, implementation in CAPTURABLE))
        harness.print_table([name, "MB", "Eager, wall µs", "In a graph, µs"], rows)


if __name__ == "__main__":
    main()
