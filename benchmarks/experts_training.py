"""Trains LoRA on blocks of Qwen3-30B-A3B's experts, in NF4 and in bf16, and loads such a model in 4 bits."""

import argparse
import gc
import tempfile
from collections.abc import Callable

import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import bnb_core
import bnb_core.hf
import harness

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
# peft adds B·A to a whole stack for each call. Applying the factors to the rows instead is the harder baseline.
NF4, PEFT, FACTORS = "NF4", "bf16, peft's adapters", "bf16, adapters as factors"


class Blocks(torch.nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        config = AutoConfig.for_model("qwen3_moe", **SIZES, norm_topk_prob=True)
        config._experts_implementation = "grouped_mm"
        self.blocks = torch.nn.ModuleList(Qwen3MoeSparseMoeBlock(config) for _ in range(count))
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.02)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x


class DenseStack(torch.nn.Module):
    """Takes the place of a `GroupedLinear4bit`, so that the adapters stay factors beside bf16 weights."""

    def __init__(self, layer: bnb_core.nn.GroupedLinear4bit) -> None:
        super().__init__()
        self.num_experts = layer.num_experts
        self.register_buffer("weight", bnb_core.functional.dequantize_4bit(layer.weight.data, layer.quant_state))

    def forward(self, x: torch.Tensor, experts: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        ends = torch.nn.functional.pad(starts, (0, 1), value=len(x))
        return torch.nn.functional.grouped_mm(x, self.weight.mT, offs=ends)


def training_step(kind: str, options: argparse.Namespace) -> tuple[Callable[[], None], float]:
    """A forward, a backward and an optimizer's step, and the MB of frozen weights."""
    torch.manual_seed(0)
    with torch.device(options.device):
        model = Blocks(options.blocks).bfloat16()
    if kind != PEFT:
        bnb_core.quantize(model, progress=False)
    model = bnb_core.hf.get_peft_model(model, LoraConfig(r=options.rank, target_modules=[]))
    if kind == FACTORS:
        for experts in [each for each in model.modules() if isinstance(each, bnb_core.nn.Experts4bit)]:
            experts.up, experts.down = DenseStack(experts.up), DenseStack(experts.down)
    weights = sum(tensor.nbytes for key, tensor in model.state_dict().items() if "lora_" not in key)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)
    x = torch.randn(1, options.tokens, SIZES["hidden_size"], device=options.device).bfloat16().requires_grad_()

    def step() -> None:
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, weights / 1e6


def _training(kind: str, options: argparse.Namespace) -> list[str]:
    gc.collect()
    step, weights = training_step(kind, options)
    torch.cuda.reset_peak_memory_stats()
    time = harness.wall_time(step, calls=5)
    if options.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        print(profile.key_averages().table("self_device_time_total", row_limit=24, max_name_column_width=110))
    return [kind, f"{time / 1e3:.1f}", f"{weights:.0f}", f"{torch.cuda.max_memory_allocated() / 1e6:.0f}"]


def _loading(options: argparse.Namespace) -> list[str]:
    config = AutoConfig.for_model("qwen3_moe", **SIZES, num_hidden_layers=options.blocks, vocab_size=1024)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(options.device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        dense, layer = (sum(each.nbytes for each in part.parameters()) for part in (model, model.model.layers[0]))
        model.save_pretrained(folder)
        del model
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loaded = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=bnb_core.hf.QuantizationConfig(), device_map=options.device
        )
    used = sum(each.nbytes for each in loaded.state_dict().values()), torch.cuda.max_memory_allocated() - before
    return [f"{size / 1e6:.0f}" for size in (dense, layer, *used)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--profile", action="store_true", help="print the kernels of one step")
    options = parser.parse_args()
    print(harness.card())
    rows = [_training(kind, options) for kind in (NF4, PEFT, FACTORS)]
    harness.print_table(["Experts", "Step, ms", "Weights, MB", "Peak, MB"], rows)
    harness.print_table(["bf16 model, MB", "One bf16 layer, MB", "Loaded, MB", "Peak, MB"], [_loading(options)])


if __name__ == "__main__":
    main()
