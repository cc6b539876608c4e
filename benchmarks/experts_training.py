"""Trains LoRA on blocks of Qwen3-30B-A3B's experts, in NF4 and in bf16, and loads such a model in 4 bits."""

import argparse
import gc
import tempfile

import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import bnb_core
import bnb_core.hf
import harness

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}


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


def _step(quantize: bool, options: argparse.Namespace) -> tuple[float, float, float]:
    """Milliseconds for a forward, a backward and an optimizer's step, MB of weights, and MB at the peak."""
    torch.manual_seed(0)
    gc.collect()
    with torch.device(options.device):
        model = Blocks(options.blocks).bfloat16()
    if quantize:
        bnb_core.quantize(model, progress=False)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    # On bf16 experts, these adapters are peft's own.
    model = bnb_core.hf.get_peft_model(model, LoraConfig(r=options.rank, target_modules=[]))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)
    x = torch.randn(1, options.tokens, SIZES["hidden_size"], device=options.device).bfloat16().requires_grad_()

    def step() -> None:
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.reset_peak_memory_stats()
    time = harness.wall_time(step, calls=5)
    if options.profile:
        with torch.profiler.profile() as profile:
            step()
            torch.cuda.synchronize()
        print(profile.key_averages().table("self_device_time_total", row_limit=24, max_name_column_width=70))
    return time / 1e3, weights / 1e6, torch.cuda.max_memory_allocated() / 1e6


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
        model = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=bnb_core.hf.QuantizationConfig(), device_map=options.device
        )
        used = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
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
    ours, dense = _step(True, options), _step(False, options)
    rows = [
        [name, f"{time:.1f}", f"{size:.0f}", f"{peak:.0f}"]
        for name, (time, size, peak) in (("NF4", ours), ("bf16", dense))
    ]
    harness.print_table(["Experts", "Step, ms", "Weights, MB", "Peak, MB"], rows)
    print(f"{dense[0] / ours[0]:.2f} times the speed, with {ours[1] / dense[1]:.1%} of the weights' memory", flush=True)
    harness.print_table(["bf16 model, MB", "One bf16 layer, MB", "Loaded, MB", "Peak, MB"], [_loading(options)])


if __name__ == "__main__":
    main()
