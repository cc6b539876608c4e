"""Fine-tune a 4-bit language model with LoRA on several GPUs, with its packed weights and optimizer state sharded.

    torchrun --standalone --nproc-per-node 2 examples/sharded_qlora.py --checkpoint run

Without GPUs it runs on CPU processes. If the checkpoint exists the run resumes, on any number of processes.
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import bnb_core


def sharded_model(name: str, device: torch.device) -> nn.Module:
    """Every process loads the same weights. Only one block at a time is ever whole on its GPU."""
    torch.manual_seed(0)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    blocks = base.model.layers
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in blocks:
        bnb_core.quantize(block, skip="lora_*", quantize_head=True, device=device, progress=False)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file to learn; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=30, help="the step to stop after")
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step, over all processes")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--checkpoint", type=Path, help="a folder that all processes see")
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    if args.batch % size:
        parser.error(f"--batch must be a multiple of the {size} processes")
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        parser.error(f"the text has only {len(tokens)} tokens; lower --length")
    sequences = tokens.unfold(0, args.length, args.length)

    model = sharded_model(args.model, device)
    optimizer = bnb_core.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=args.lr)

    def snapshot(step: int) -> dict:
        weights, state = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": state, "step": step}

    done = 0
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        saved = snapshot(done)
        dcp.load(saved, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["step"]

    for step in range(done + 1, args.steps + 1):
        # The step alone decides the batch, so the curve does not depend on the number of processes.
        chosen = torch.randint(len(sequences), (args.batch,), generator=torch.Generator().manual_seed(step))
        batch = sequences[chosen.chunk(size)[rank]].to(device)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step:3}  loss {total.item() / size:.4f}", flush=True)

    if args.checkpoint and args.steps > done:
        dcp.save(snapshot(args.steps), checkpoint_id=args.checkpoint)
    dist.destroy_process_group()
    if device.type == "cpu":
        # gloo's threads live on, and one that frees a tensor while Python shuts down aborts the process.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
